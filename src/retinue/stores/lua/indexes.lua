-- The indexes by which agents are listed.
--
-- An index holds the agents of one kind and condition. A member is an agent's `since` in 16 digits
-- and then the rest of its name, from the slash on. All scores are 0, so the members are in the
-- order of their bytes.
--
-- Each agent is in two: that of its whole kind, and that of its shelf. A shelf is a run of agents
-- that are neighbours by name, and is known by its `start`, the least rest that belongs on it. So
-- those with a prefix are on consecutive shelves, and only the first and the last hold any others.

local CONDITIONS = { 'idle', 'queued', 'running', 'waiting', 'failed' }
local SHELF_CAPACITY = 1024

-- Returns the kind and the rest.
local function split_name(name)
  return name:match('^([^/]*)(.*)')
end

local function rest_of(member)
  return member:sub(17)
end

local function kind_index(condition, kind)
  return key('agents', condition .. ':' .. kind)
end

local function shelf_index(condition, kind, start)
  return key('shelf', condition .. ':' .. kind .. start)
end

---- Shelves ---------------------------------------------------------------------------------------

-- The start of the last shelf up to this bound. The first starts at '', and is not in `shelves`.
local function shelf_at(kind, bound)
  return call('ZREVRANGEBYLEX', key('shelves', kind), bound, '-', 'LIMIT', 0, 1)[1] or ''
end

local function resize_shelf(kind, start, change)
  local size = call('HINCRBY', key('sizes', kind), start, change)
  if size == 0 then unset('sizes', kind, start) end
  return size
end

local function split_shelf(kind, start)
  local members, sample, count = {}, {}, 0
  for _, condition in ipairs(CONDITIONS) do
    members[condition] = call('ZRANGE', shelf_index(condition, kind, start), 0, -1)
    for _, member in ipairs(members[condition]) do
      count = count + 1
      if count % 16 == 0 then sample[#sample + 1] = rest_of(member) end
    end
  end
  local middle, moved = sorted(sample)[math.ceil(#sample / 2)], 0
  for _, condition in ipairs(CONDITIONS) do
    for _, member in ipairs(members[condition]) do
      if not precedes(rest_of(member), middle) then
        call('ZREM', shelf_index(condition, kind, start), member)
        moved = moved + call('ZADD', shelf_index(condition, kind, middle), 0, member)
      end
    end
  end
  call('ZADD', key('shelves', kind), 0, middle)
  resize_shelf(kind, middle, moved)
  resize_shelf(kind, start, -moved)
end

-- A shelf joins the one before it if it is empty, or if together they are at most half full.
local function merge_shelf(kind, start, size)
  local before = shelf_at(kind, '(' .. start)
  if size > 0 and size + resize_shelf(kind, before, 0) > SHELF_CAPACITY / 2 then return end
  for _, condition in ipairs(CONDITIONS) do
    local from, to = shelf_index(condition, kind, start), shelf_index(condition, kind, before)
    call('ZUNIONSTORE', to, 2, to, from)
    call('UNLINK', from)
  end
  call('ZREM', key('shelves', kind), start)
  resize_shelf(kind, start, -size)
  resize_shelf(kind, before, size)
end

-- `old` and `new` each have a `condition` and a `since`, unless the agent is absent.
local function reindex(name, old, new)
  local kind, rest = split_name(name)
  local start = shelf_at(kind, '[' .. rest)
  if old.since then
    call('ZREM', kind_index(old.condition, kind), digits(old.since) .. rest)
    call('ZREM', shelf_index(old.condition, kind, start), digits(old.since) .. rest)
  end
  if new.since then
    call('ZADD', kind_index(new.condition, kind), 0, digits(new.since) .. rest)
    call('ZADD', shelf_index(new.condition, kind, start), 0, digits(new.since) .. rest)
  end
  if not old.since then
    call('SADD', key('kinds'), kind)
    if resize_shelf(kind, start, 1) > SHELF_CAPACITY then split_shelf(kind, start) end
  elseif not new.since then
    local size = resize_shelf(kind, start, -1)
    if start ~= '' then merge_shelf(kind, start, size) end
    if call('EXISTS', key('sizes', kind)) == 0 then call('SREM', key('kinds'), kind) end
  end
end

---- Searches --------------------------------------------------------------------------------------

-- A search has the fields of `ListAgents`, but a list of `conditions`. It merges readers, each of
-- which goes through one index and stands at an agent, so that it has a `since` and an `agent`.

local function first_bound(search, kind)
  local cursor = search.cursor
  if not cursor then return search.is_rising and '-' or '+' end
  local name, since = cursor.agent, digits(math.max(0, math.min(cursor.since, 2 ^ 53)))
  if starts_with(name, kind) then return '(' .. since .. name:sub(#kind + 1) end
  if precedes(kind, name) then return '(' .. since .. LAST_BYTE end
  return (search.is_rising and '[' or '(') .. since
end

-- Most readers are never asked for a second agent, so each reads one at first, and then ever more.
local function read_on(search, reader)
  local command, last = 'ZREVRANGEBYLEX', '-'
  if search.is_rising then command, last = 'ZRANGEBYLEX', '+' end
  local members = call(command, reader.index, reader.bound, last, 'LIMIT', 0, reader.step)
  reader.bound = #members == reader.step and '(' .. members[#members]
  reader.members, reader.at, reader.step = members, 0, math.min(4 * reader.step, 256)
end

-- Go on to the next agent with the prefix. Returns whether there is one.
local function advance(search, reader)
  local wanted = search.wanted
  while reader.at < #reader.members or reader.bound do
    if reader.at == #reader.members then read_on(search, reader) end
    for at = reader.at + 1, #reader.members do
      local member = reader.members[at]
      if member:sub(17, 16 + #wanted) == wanted then
        reader.since, reader.agent = tonumber(member:sub(1, 16)), reader.kind .. rest_of(member)
        reader.at = at
        return true
      end
    end
    reader.at = #reader.members
  end
  return false
end

-- The indexes that hold the kind's agents with the prefix.
local function indexes_for(search, kind)
  local wanted, starts, indexes = search.wanted, nil, {}
  if wanted ~= '' then
    starts = call('ZRANGEBYLEX', key('shelves', kind), '(' .. wanted, '(' .. wanted .. LAST_BYTE)
    starts[#starts + 1] = shelf_at(kind, '[' .. wanted)
  end
  for _, condition in ipairs(search.conditions) do
    -- It is quicker to read a short index whole than to ask every shelf.
    if not starts or call('ZCARD', kind_index(condition, kind)) <= #starts then
      indexes[#indexes + 1] = kind_index(condition, kind)
    else
      for _, start in ipairs(starts) do
        indexes[#indexes + 1] = shelf_index(condition, kind, start)
      end
    end
  end
  return indexes
end

local function comes_first(search, a, b)
  if not search.is_rising then a, b = b, a end
  if a.since ~= b.since then return a.since < b.since end
  return precedes(a.agent, b.agent)
end

-- The readers are a binary heap. This moves the one at `i` down to its place.
local function sift(search, heap, i)
  local first = i
  for child = 2 * i, math.min(2 * i + 1, #heap) do
    if comes_first(search, heap[child], heap[first]) then first = child end
  end
  if first == i then return end
  heap[i], heap[first] = heap[first], heap[i]
  return sift(search, heap, first)
end

-- Returns the names.
local function find_agents(search)
  local heap, names = {}, {}
  search.wanted = search.prefix == '' and '' or '/' .. search.prefix
  for _, kind in ipairs(search.kind and { search.kind } or call('SMEMBERS', key('kinds'))) do
    local bound = first_bound(search, kind)
    for _, index in ipairs(indexes_for(search, kind)) do
      local reader = { index = index, kind = kind, bound = bound, members = {}, at = 0, step = 1 }
      if advance(search, reader) then heap[#heap + 1] = reader end
    end
  end
  for i = math.floor(#heap / 2), 1, -1 do sift(search, heap, i) end
  while #heap > 0 and #names < search.count do
    names[#names + 1] = heap[1].agent
    if not advance(search, heap[1]) then
      heap[1] = heap[#heap]
      heap[#heap] = nil
    end
    sift(search, heap, 1)
  end
  return names
end
