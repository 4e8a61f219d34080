-- Runs commands if every guard and cap holds. KEYS[1] marks this transaction as applied, so
-- that a retry after a lost reply succeeds without running again. It is followed by one key
-- for each guard, two for each cap, and one for each command.
--
-- ARGV has three parts:
--   the number of guards, then each guard's hash field and required value ('' for absent);
--   the number of caps, then each cap's hash field and the amount to be added;
--   each command's name, the number of its arguments after the key, and those arguments.
--
-- It returns an empty list on success, 'conflict', or the field and value of the exceeded cap.
if redis.call('EXISTS', KEYS[1]) == 1 then
  return {}
end

local key, arg = 2, 2
for _ = 1, tonumber(ARGV[1]) do
  if (redis.call('HGET', KEYS[key], ARGV[arg]) or '') ~= ARGV[arg + 1] then
    return {'conflict'}
  end
  key, arg = key + 1, arg + 2
end

local caps = tonumber(ARGV[arg])
arg = arg + 1
for _ = 1, caps do
  local cap = redis.call('HGET', KEYS[key + 1], ARGV[arg])
  if cap and tonumber(redis.call('HGET', KEYS[key], ARGV[arg]) or 0) + tonumber(ARGV[arg + 1]) > tonumber(cap) then
    return {ARGV[arg], cap}
  end
  key, arg = key + 2, arg + 2
end

redis.call('SET', KEYS[1], '', 'EX', 600)
local skip = false
while key <= #KEYS do
  local last = arg + 1 + tonumber(ARGV[arg + 1])
  if skip then
    skip = false
  elseif ARGV[arg] == 'skip-if-exists' then
    skip = redis.call('EXISTS', KEYS[key]) == 1
  elseif ARGV[arg] ~= 'count' then
    redis.call(ARGV[arg], KEYS[key], unpack(ARGV, arg + 2, last))
  elseif redis.call('HINCRBY', KEYS[key], ARGV[arg + 2], ARGV[last]) == 0 then
    redis.call('HDEL', KEYS[key], ARGV[arg + 2])
  end
  key, arg = key + 1, last + 1
end
return {}
