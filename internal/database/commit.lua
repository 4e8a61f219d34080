-- Runs commands if every guard and cap holds. KEYS[1] marks this transaction as done, so
-- that one repeated after a lost reply succeeds without running again. Then come one key
-- for each guard, two for each cap, and one for each command.
--
-- ARGV: the number of guards; for each a hash field and the value that it must have, empty
-- for none. The number of caps; for each a hash field and what is to be added to it. Then
-- for each command its name, the number of its arguments after the key, and those.
--
-- It returns nothing if it was applied, 'conflict', or the field and value of a cap.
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
while key <= #KEYS do
  local last = arg + 1 + tonumber(ARGV[arg + 1])
  if ARGV[arg] ~= 'count' then
    redis.call(ARGV[arg], KEYS[key], unpack(ARGV, arg + 2, last))
  elseif redis.call('HINCRBY', KEYS[key], ARGV[arg + 2], ARGV[last]) == 0 then
    redis.call('HDEL', KEYS[key], ARGV[arg + 2])
  end
  key, arg = key + 1, last + 1
end
return {}
