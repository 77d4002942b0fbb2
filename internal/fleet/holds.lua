-- Returns the version and the rules. Given new ones, it first stores them, unless the version has moved.
local holds = KEYS[1]
local knownVersion, version, rules, channel, instance = unpack(ARGV)

if version and (redis.call('HGET', holds, 'version') or '') == knownVersion then
  redis.call('PERSIST', holds) -- a first write that a full Redis allows
  redis.call('HSET', holds, 'version', version, 'rules', rules)
  redis.pcall('PUBLISH', channel, instance)
end
local stored = redis.call('HMGET', holds, 'version', 'rules')
return { stored[1] or '', stored[2] or '[]' }
