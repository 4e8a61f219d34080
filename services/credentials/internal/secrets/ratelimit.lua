-- Counts a use and returns 0, or returns the milliseconds until the next use is allowed. The list holds
-- the times of the latest uses, newest first, which makes the limit a sliding window.
local uses, limit, period = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local oldest = redis.call('LINDEX', uses, limit - 1)
if oldest and oldest + period > now then
  return oldest + period - now
end
redis.call('LPUSH', uses, string.format('%d', now))
redis.call('LTRIM', uses, 0, limit - 1)
redis.call('PEXPIRE', uses, ARGV[2])
return 0
