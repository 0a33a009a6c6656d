-- How an agent's turns are kept.
--
-- Two sorted sets, `listed` and `unlisted`, hold each turn's handle, with its number as the score.
-- The hash `turns` holds the rest of a settled turn under its number, and its context under
-- `context:NUMBER`. The rest of an open turn is in its handle. A turn that is `known` has only
-- what the sorted sets say: `number`, `handle` and `is_listed`.
--
-- A key is free once its handle has expired, so turns can share a handle. Then only the last listed
-- one has the bare handle as its member. Each earlier one adds `LAST_BYTE` and the number of the
-- next. An unlisted turn adds its own number in that way.

local function marked(handle, number)
  return handle .. LAST_BYTE .. number
end

local function number_of(agent, handle)
  return tonumber(call('ZSCORE', key('listed', agent.name), handle))
end

-- A listed turn must be later than all others with its handle.
local function add_known(agent, turn)
  local listed, handle, number = key('listed', agent.name), turn.handle, turn.number
  if not turn.is_listed then
    call('ZADD', key('unlisted', agent.name), number, marked(handle, number))
  elseif call('ZADD', listed, 'NX', number, handle) == 0 then
    call('ZADD', listed, number_of(agent, handle), marked(handle, number), number, handle)
  end
end

-- A listed turn must be the last with its handle.
local function drop_known(agent, turn)
  local listed, member = key('listed', agent.name), marked(turn.handle, turn.number)
  if not turn.is_listed then return call('ZREM', key('unlisted', agent.name), member) end
  local earlier = call('ZSCORE', listed, member)
  call('ZREM', listed, turn.handle, member)
  if earlier then call('ZADD', listed, earlier, turn.handle) end
end

local function as_known(role, flat)
  local turns = {}
  for i = 1, #flat, 2 do
    local handle = flat[i]:sub(1, (flat[i]:find(LAST_BYTE, 1, true) or 0) - 1)
    local number = tonumber(flat[i + 1])
    turns[#turns + 1] = { handle = handle, number = number, is_listed = role == 'listed' }
  end
  return turns
end

-- Those of one sorted set, the last first.
local function last_known(agent, role, count, before)
  local bound, turns = before and '(' .. digits(before) or '+inf', key(role, agent.name)
  return as_known(
    role, call('ZREVRANGEBYSCORE', turns, bound, '-inf', 'WITHSCORES', 'LIMIT', 0, limit(count))
  )
end

-- The number of the listed turn that has this name, as `ReadTurns` gives it.
local function number_named(agent, name)
  local handle, number = name:match('^(.*)%.(%-?[1-9]%d*)$')
  if not handle then return number_of(agent, name) end
  local flat = call('ZRANGEBYSCORE', key('listed', agent.name), number:sub(1, 20), '+inf',
    'WITHSCORES', 'LIMIT', 0, 1)
  local turn = as_known('listed', flat)[1]
  return turn and turn.handle == handle and turn.number == tonumber(number) and turn.number or nil
end

-- Those of both sorted sets from the number `first` on, or all, in order.
local function known_from(agent, first)
  local turns = {}
  for _, role in ipairs({ 'listed', 'unlisted' }) do
    local flat = call('ZRANGEBYSCORE', key(role, agent.name), first or '-inf', '+inf', 'WITHSCORES')
    for _, turn in ipairs(as_known(role, flat)) do turns[#turns + 1] = turn end
  end
  table.sort(turns, function(a, b) return a.number < b.number end)
  return turns
end

-- A settled turn is stored as a MessagePack array of these, with false for those that it lacks.
local PARTS = { 'status', 'started_at', 'ended_at', 'entry', 'input', 'summary' }

local function context_field(number)
  return 'context:' .. number
end

-- Store a settled turn, and any other `fields` of the same hash.
local function put_turn(agent, turn, fields)
  local number = turn.number
  fields = fields or {}
  fields[number] = cmsgpack.pack(map(PARTS, function(part) return turn[part] or false end))
  fields[context_field(number)] = turn.context
  set('turns', agent.name, fields)
  if turn.entry then agent.through = math.max(agent.through or number, number) end
  if turn.context then agent.context = math.max(agent.context or number, number) end
end

local function add_turn(agent, turn)
  add_known(agent, turn)
  put_turn(agent, turn)
end

-- Fills in a known turn, but for its context. Returns nothing if it has not settled.
local function read_settled(agent, turn)
  local packed = get('turns', agent.name, turn.number)
  if not packed then return nil end
  for i, value in ipairs(cmsgpack.unpack(packed)) do turn[PARTS[i]] = value or nil end
  return turn
end

local function context_of(agent, turn)
  return get('turns', agent.name, context_field(turn.number)) or nil
end

-- The settled ones among known turns, each whole.
local function whole_turns(agent, known)
  local turns = {}
  for _, turn in ipairs(known) do
    if read_settled(agent, turn) then
      turn.context, turns[#turns + 1] = context_of(agent, turn), turn
    end
  end
  return turns
end

local function as_answer(turn)
  for _, part in ipairs({ 'entry', 'context', 'input', 'summary' }) do
    turn[part] = bytes(turn[part])
  end
  return turn
end

-- The last turn in one sorted set for which `test` holds.
local function last_where(agent, role, test)
  local page = last_known(agent, role, 8)
  while #page > 0 do
    for _, turn in ipairs(page) do
      if test(agent, turn) then return turn end
    end
    page = last_known(agent, role, 256, page[#page].number)
  end
end

local function last_number_where(agent, test)
  local listed, unlisted = last_where(agent, 'listed', test), last_where(agent, 'unlisted', test)
  if listed and unlisted then return math.max(listed.number, unlisted.number) end
  return listed and listed.number or unlisted and unlisted.number
end

local function has_entry(agent, turn)
  return read_settled(agent, turn) and turn.entry
end

local function has_context(agent, turn)
  return call('HEXISTS', key('turns', agent.name), context_field(turn.number)) == 1
end

-- Bring the agent's record up to date after turns were removed or copied.
local function review_turns(agent)
  if agent.through and not has_entry(agent, { number = agent.through }) then
    agent.through = last_number_where(agent, has_entry)
  end
  if agent.context and not has_context(agent, { number = agent.context }) then
    agent.context = last_number_where(agent, has_context)
  end
  local last = last_where(agent, 'listed', read_settled)
  agent.ended, agent.has_moved = last and last.status, true
end

local function erase_turn(agent, turn)
  unset('turns', agent.name, turn.number, context_field(turn.number))
end

local function journal_of(agent)
  return agent.journal_of and map(stream_values('journal', agent.name), bytes) or {}
end

local function empty_journal(agent)
  remove(agent.name, 'journal')
  agent.journal_of = nil
end
