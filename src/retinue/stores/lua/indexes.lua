-- The indexes by which agents are listed.
--
-- An index holds the agents of one kind and group. A member is an agent's `since` in 16 digits
-- and then the rest of its name, from the slash on. All scores are 0, so the members are in the
-- order of their bytes.
--
-- Each agent is in two: that of its whole kind, and that of its shelf. A shelf is a run of agents
-- that are neighbours by name, and is known by its `start`, the least rest that belongs on it. So
-- those with a prefix are on consecutive shelves, and only the first and the last hold any others.

-- An agent's group is its condition. But one that only a delayed send keeps from being forgotten is
-- in a group of its own, so that `Forget` need not pass over it.
local GROUPS = {
  'idle', 'queued', 'running', 'waiting', 'failed', 'idle+delayed', 'failed+delayed',
}
local WITH_DELAYED = { idle = 'idle+delayed', failed = 'failed+delayed' }
local SHELF_CAPACITY = 1024

local function group_of(agent)
  return agent.delayed and WITH_DELAYED[agent.condition] or agent.condition
end

-- Returns the kind and the rest.
local function split_name(name)
  return name:match('^([^/]*)(.*)')
end

local function rest_of(member)
  return member:sub(17)
end

local function kind_index(group, kind)
  return key('agents', group .. ':' .. kind)
end

local function shelf_index(group, kind, start)
  return key('shelf', group .. ':' .. kind .. start)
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
  for _, group in ipairs(GROUPS) do
    members[group] = call('ZRANGE', shelf_index(group, kind, start), 0, -1)
    for _, member in ipairs(members[group]) do
      count = count + 1
      if count % 16 == 0 then sample[#sample + 1] = rest_of(member) end
    end
  end
  local middle, moved = sorted(sample)[math.ceil(#sample / 2)], 0
  for _, group in ipairs(GROUPS) do
    for _, member in ipairs(members[group]) do
      if not precedes(rest_of(member), middle) then
        call('ZREM', shelf_index(group, kind, start), member)
        moved = moved + call('ZADD', shelf_index(group, kind, middle), 0, member)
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
  for _, group in ipairs(GROUPS) do
    local from, to = shelf_index(group, kind, start), shelf_index(group, kind, before)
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
    call('ZREM', kind_index(group_of(old), kind), digits(old.since) .. rest)
    call('ZREM', shelf_index(group_of(old), kind, start), digits(old.since) .. rest)
  end
  if new.since then
    call('ZADD', kind_index(group_of(new), kind), 0, digits(new.since) .. rest)
    call('ZADD', shelf_index(group_of(new), kind, start), 0, digits(new.since) .. rest)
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
