-- One route's stale copies. ARGV: the step, then its own.
local bodies, expiry = KEYS[1], KEYS[2]

local function remove(url)
  local size = redis.call('HSTRLEN', bodies, url)
  redis.call('ZREM', expiry, url)
  if size > 0 then
    redis.call('HDEL', bodies, url)
    redis.call('HINCRBY', bodies, 'size', -size)
  end
end

local steps = {}

function steps.put(channel, heading, url, data, ttl, maxSize)
  redis.call('HINCRBY', bodies, 'size', 0) -- a first write that a full Redis refuses
  if redis.call('EXISTS', expiry) == 0 then -- it has expired with its last copies, which nobody removed
    redis.call('DEL', bodies)
  end
  remove(url)
  local value = digits(now) .. ' ' .. data
  redis.call('HSET', bodies, url, value)
  redis.call('HINCRBY', bodies, 'size', #value)
  redis.call('ZADD', expiry, now + ttl, url)
  outlast(bodies, tonumber(ttl))
  outlast(expiry, tonumber(ttl))
  for _ = 1, 1000 do
    local first = redis.call('ZRANGE', expiry, 0, 0, 'WITHSCORES')
    if not first[1] or tonumber(first[2]) > now and tonumber(redis.call('HGET', bodies, 'size')) <= tonumber(maxSize) then
      break
    end
    remove(first[1])
  end
  redis.pcall('PUBLISH', channel, heading .. data)
  return {}
end

function steps.drop(channel, heading, url)
  remove(url)
  redis.pcall('PUBLISH', channel, heading)
  return {}
end

-- Returns the next cursor, then some URLs. Redis gives all of a small set at once, whatever COUNT says.
function steps.scan(cursor)
  local found = redis.call('ZSCAN', expiry, cursor, 'COUNT', 100)
  local reply = { found[1] }
  for i = 1, #found[2], 2 do
    if tonumber(found[2][i + 1]) > now then
      reply[#reply + 1] = found[2][i]
    end
  end
  return reply
end

-- Returns the age and the data of each URL in turn, empty if it has no copy, until it has enough bytes.
function steps.fetch(enough, ...)
  local reply, size = {}, 0
  for _, url in ipairs({ ... }) do
    local value = redis.call('HGET', bodies, url) or ''
    local written, start = string.match(value, '^(%d+) ()')
    reply[#reply + 1] = written and digits(math.max(now - written, 0)) .. 'ms' or ''
    reply[#reply + 1] = written and string.sub(value, start) or ''
    size = size + #value
    if size >= tonumber(enough) then
      break
    end
  end
  return reply
end

return steps[ARGV[1]](unpack(ARGV, 2))
