-- Adds one gateway's use to each team in KEYS, and returns the counts of all gateways.
-- ARGV holds the gateway's id, its lease in seconds, and a line of numbers for each team.
-- Fractions go as text, since Redis would cut them to whole numbers.
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local own, lease = 'gateway:' .. ARGV[1], tonumber(ARGV[2])
local replies = {}

-- The gateway's own count is a floor, which makes up for a lost sync or a restarted server.
-- It is up to a second old, and taken as it is would undo that much leaking at every sync.
local function leaked(count, limit, minutes, added, floor)
  if limit == 0 then return 0 end
  return math.max(floor - limit / 60, math.max(0, (tonumber(count) or 0) - limit * minutes) + added)
end

for index, key in ipairs(KEYS) do
  local numbers = {}
  for number in string.gmatch(ARGV[index + 2], '%S+') do table.insert(numbers, tonumber(number)) end
  local per_minute, tokens_per_minute, most, new_requests, new_tokens, own_requests, own_tokens,
    own_open, own_reserved, asking = unpack(numbers)

  local stored, open, reserved, claimed = {}, 0, 0, 0
  local fields = redis.call('HGETALL', key)
  for at = 1, #fields, 2 do
    local name, value = fields[at], fields[at + 1]
    if string.sub(name, 1, 8) ~= 'gateway:' then
      stored[name] = value
    elseif name ~= own then
      local held = cjson.decode(value)
      if held[1] < now then
        redis.call('HDEL', key, name)
      else
        open, reserved, claimed = open + held[2], reserved + held[3], claimed + held[4]
      end
    end
  end

  local minutes = math.max(0, now - (tonumber(stored.at) or now)) / 60
  local requests = leaked(stored.requests, per_minute, minutes, new_requests, own_requests)
  local tokens = leaked(stored.tokens, tokens_per_minute, minutes, new_tokens, own_tokens)

  -- Room for the requests that wait for this answer, so that no other gateway gives it away too.
  local claim = asking
  if per_minute > 0 then claim = math.min(claim, math.floor(per_minute - requests - claimed)) end
  if most > 0 then claim = math.min(claim, most - own_open - open - claimed) end

  local held = cjson.encode({now + lease, own_open, own_reserved, math.max(0, claim)})
  redis.call('HSET', key, 'at', now, 'requests', requests, 'tokens', tokens, own, held)
  local debt = math.max(requests / math.max(1, per_minute), tokens / math.max(1, tokens_per_minute))
  redis.call('EXPIRE', key, math.ceil(lease + math.min(60 * debt, 1e8)))
  replies[index] = {tostring(requests), tostring(tokens), open, reserved, claimed}
end
return replies
