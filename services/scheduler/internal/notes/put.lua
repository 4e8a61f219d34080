-- Writes a note and returns the stored value, or nothing if the lineage is at its limit. The field `bytes`
-- holds the total size of the other fields.
local notes = KEYS[1]
local name, note, if_absent, max_notes, max_bytes, ttl = unpack(ARGV)

local old = redis.call('HGET', notes, name)
if old and if_absent == '1' then
  note = old
else
  local bytes = tonumber(redis.call('HGET', notes, 'bytes') or 0) + #note - #(old or '')
  if bytes > tonumber(max_bytes) or (not old and redis.call('HLEN', notes) > tonumber(max_notes)) then
    return false
  end
  redis.call('HSET', notes, name, note, 'bytes', bytes)
end
redis.call('EXPIRE', notes, ttl)
return note
