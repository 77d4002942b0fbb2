-- Goes in front of every script.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- %d would overflow in a 32-bit Redis.
local function digits(number)
  return string.format('%.0f', number)
end

local function outlast(key, life)
  if redis.call('PTTL', key) < life then
    redis.call('PEXPIRE', key, life)
  end
end

