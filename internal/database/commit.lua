-- Runs commands if every guard holds. KEYS[1] marks this transaction as done, so
-- that one repeated after a lost reply succeeds without running again. Then
-- comes one key for each guard and each command.
--
-- ARGV: the number of guards; for each a hash field and the value that it must
-- have, empty for none; then for each command its name, the number of its
-- arguments after the key, and those.
if redis.call('EXISTS', KEYS[1]) == 1 then
  return 1
end

local key, arg = 2, 2
for _ = 1, tonumber(ARGV[1]) do
  if (redis.call('HGET', KEYS[key], ARGV[arg]) or '') ~= ARGV[arg + 1] then
    return 0
  end
  key, arg = key + 1, arg + 2
end

redis.call('SET', KEYS[1], '', 'EX', 600)
while key <= #KEYS do
  local last = arg + 1 + tonumber(ARGV[arg + 1])
  redis.call(ARGV[arg], KEYS[key], unpack(ARGV, arg + 2, last))
  key, arg = key + 1, last + 1
end
return 1
