-- The steps of the idempotency store. ARGV: the step, the keys' prefix, a name, then the step's own.
local step, prefix, name = ARGV[1], ARGV[2], ARGV[3]
local FREE, RUNNING, UNKNOWN, TOO_LARGE = '0', '1', '3', '4'
local COMMON = string.rep('0', 32)

local callersKey = prefix .. 'callers:' .. name

local function load(caller)
  local key = prefix .. 'record:' .. name .. ':' .. caller
  local fields = redis.call('HMGET', key, 'state', 'token', 'lease', 'scope', 'size')
  local r = { key = key, caller = caller, state = fields[1] or FREE, token = fields[2], scope = fields[4], size = fields[5] }
  if r.state == RUNNING and tonumber(fields[3]) < now then
    r.state = UNKNOWN
  end
  r.releasable = r.state == UNKNOWN or r.state == TOO_LARGE
  return r
end

local function dataOf(r)
  return redis.call('HGET', r.key, 'data') or ''
end

-- A scope's ledger lists its records by expiry, and its usage sums their sizes.
local function entryOf(r)
  return name .. ':' .. r.caller .. ':' .. r.size
end

local function count(scope, entry, sign)
  local caller, size = string.match(entry, ':(%x+):(%d+)$')
  for _, field in ipairs({ 'total', caller }) do
    if redis.call('HINCRBY', prefix .. 'usage:' .. scope, field, sign .. size) <= 0 then
      redis.call('HDEL', prefix .. 'usage:' .. scope, field)
    end
  end
end

local function discharge(scope, entry)
  if redis.call('ZREM', prefix .. 'ledger:' .. scope, entry) == 1 then
    count(scope, entry, '-')
  end
end

local function keep(r, life)
  local ledger = prefix .. 'ledger:' .. r.scope
  if redis.call('ZADD', ledger, now + life, entryOf(r)) == 1 then
    count(r.scope, entryOf(r), '')
  end
  redis.call('PEXPIRE', r.key, life)
  outlast(ledger, life)
  outlast(prefix .. 'usage:' .. r.scope, life)
  if r.caller ~= COMMON then
    redis.call('ZREMRANGEBYSCORE', callersKey, '-inf', now - 1)
    redis.call('ZADD', callersKey, now + life, r.caller)
    outlast(callersKey, life)
  end
end

local function remove(r)
  discharge(r.scope, entryOf(r))
  redis.call('DEL', r.key)
  redis.call('ZREM', callersKey, r.caller)
end

local steps = {}

function steps.get(caller)
  local r = load(caller)
  return { r.state, dataOf(r) }
end

function steps.claim(caller, token, scope, data, size, replaces, maxSize, ttl, lease)
  local r = load(caller)
  if r.token == token then -- the call was repeated
    return { 'held' }
  end
  if r.state ~= FREE and not (r.releasable and replaces ~= '' and replaces == dataOf(r)) then
    return { 'taken', r.state, dataOf(r) }
  end
  local policy = string.match(redis.call('INFO', 'memory'), 'maxmemory_policy:([%w-]+)')
  if policy ~= 'noeviction' then
    return { 'evicts', policy or 'unknown' }
  end
  -- Redis checks maxmemory only at a script's first write, so that has to be one which it refuses.
  redis.call('HINCRBY', prefix .. 'usage:' .. scope, 'total', 0)
  outlast(prefix .. 'usage:' .. scope, tonumber(lease))
  if redis.call('EXISTS', prefix .. 'ledger:' .. scope) == 0 then -- it has expired with its last records, which nobody discharged
    redis.call('DEL', prefix .. 'usage:' .. scope)
  end

  if r.state ~= FREE then
    remove(r)
  else
    for _, entry in ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'ledger:' .. scope, '-inf', now - 1, 'LIMIT', 0, 200)) do
      discharge(scope, entry)
    end
    local used = redis.call('HMGET', prefix .. 'usage:' .. scope, 'total', caller)
    local left = maxSize - (used[1] or 0) - size
    if left < 0 then
      return { 'full' }
    elseif caller ~= COMMON and (used[2] or 0) + size > left then
      return { 'share' }
    end
  end
  r.scope, r.size = scope, size
  redis.call('HSET', r.key, 'state', RUNNING, 'token', token, 'lease', now + lease, 'scope', scope, 'size', size, 'data', data)
  keep(r, ttl + lease)
  return { 'held' }
end

function steps.renew(caller, token, ttl, lease)
  local r = load(caller)
  if r.token == token then
    redis.call('PEXPIRE', r.key, ttl + lease) -- a first write that a full Redis allows
    redis.call('HSET', r.key, 'lease', now + lease)
    keep(r, ttl + lease)
  end
  return {}
end

function steps.settle(caller, token, state, data, size, ttl)
  local r = load(caller)
  if r.token == token then
    remove(r)
    if state ~= FREE then
      r.size = size
      redis.call('HSET', r.key, 'state', state, 'scope', r.scope, 'size', size, 'data', data)
      keep(r, tonumber(ttl))
    end
  end
  return {}
end

function steps.release()
  local callers, states = redis.call('ZRANGE', callersKey, 0, -1), {}
  callers[#callers + 1] = COMMON
  for i, caller in ipairs(callers) do
    local r = load(caller)
    states[i] = r.state
    if r.releasable then
      remove(r)
    end
  end
  return states
end

return steps[step](unpack(ARGV, 4))
