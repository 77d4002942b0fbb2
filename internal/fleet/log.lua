-- Adds the caller's records to the log and returns a page of what it has not read.
-- A record is skipped if its id has been written since the caller last read.
-- Redis checks maxmemory only at a script's first write. Here that is always one which it allows: the log is bounded.
local head, log, index, holds = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local knownEpoch, read, spareEpoch, channel, instance = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
local maxRecords, life, pageSize = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])

local stored = redis.call('HMGET', head, 'epoch', 'seq', 'oldest')
local epoch, seq, oldest = stored[1], tonumber(stored[2]) or 0, tonumber(stored[3]) or 1
local changed = false

if not epoch or epoch == knownEpoch and read > seq then -- flushed, or restored from an older snapshot
  redis.call('PEXPIRE', head, life)
  redis.call('HSET', head, 'epoch', spareEpoch)
  if not epoch then
    redis.call('DEL', log, index)
  end
  epoch, changed = spareEpoch, true
end

if epoch ~= knownEpoch then
  read = 0
else
  for i = 9, #ARGV, 2 do
    local id = ARGV[i]
    local last = tonumber(redis.call('HGET', index, id)) or 0
    if last <= read then
      seq, changed = seq + 1, true
      redis.call('ZREMRANGEBYSCORE', log, last, last)
      redis.call('HSET', index, id, seq)
      redis.call('ZADD', log, seq, table.concat({ digits(seq), digits(now), id, ARGV[i + 1] }, ' '))
    end
  end
end

if changed then
  local count = redis.call('ZCARD', log)
  for _ = 1, math.min(count, pageSize) do
    local first, written, id = string.match(redis.call('ZRANGE', log, 0, 0)[1], '^(%d+) (%d+) (%x+) ')
    if first and count <= maxRecords and now - written < life then
      break
    end
    redis.call('ZREMRANGEBYRANK', log, 0, 0)
    redis.call('HDEL', index, id or '')
    count, oldest = count - 1, (first or oldest) + 1
  end
  redis.call('HSET', head, 'seq', seq, 'oldest', oldest)
  for _, key in ipairs({ head, log, index }) do
    redis.call('PEXPIRE', key, life)
  end
  redis.pcall('PUBLISH', channel, instance) -- where an ACL denies it, the periodic call does
end

local reply = {
  epoch, time[1] .. string.format('%06d', time[2]), tostring(seq), tostring(oldest), redis.call('HGET', holds, 'version') or '',
}
if read < seq then
  local page = redis.call('ZRANGEBYSCORE', log, read + 1, '+inf', 'LIMIT', 0, pageSize)
  if #page == pageSize then
    reply[3] = redis.call('ZSCORE', log, page[#page])
  end
  for _, entry in ipairs(page) do
    reply[#reply + 1] = entry
  end
end
return reply
