-- The record of each agent, and the indexes by which agents are found.

---- Records ---------------------------------------------------------------------------------------

-- A record is read once in a batch. An operation changes it as a table, and `save_agents` then
-- writes what differs. All its values are short, so that the server keeps the hash compact.
--
-- kind, entry           its queue, and its entry there, while it has work
-- running               the handle of its open turn
-- token, owner, writes  its lease, and the number of writes under it
-- sends                 the last number that was given out; only an absent agent has none
-- through, context      the numbers of the last turn with an entry, and the last with a context
-- generation, since, condition, ended and journal_of are as in `ops.py`.
local FIELDS = {
  'kind', 'entry', 'running', 'owner', 'condition', 'ended',
  'token', 'writes', 'sends', 'through', 'context', 'generation', 'since', 'journal_of',
}
local FIRST_NUMBER = 7 -- The fields from here on are numbers.

local records, in_use = {}, {}

local function agent_named(name)
  if not records[name] then
    local agent = { name = name, stored = {} }
    for i, value in ipairs(call('HMGET', key('agent', name), unpack(FIELDS))) do
      if i >= FIRST_NUMBER then value = tonumber(value) end
      agent[FIELDS[i]], agent.stored[FIELDS[i]] = value or nil, value or nil
    end
    records[name] = agent
  end
  local agent = records[name]
  if not agent.is_in_use then agent.is_in_use, in_use[#in_use + 1] = true, agent end
  return agent
end

local function exists(agent)
  return agent.sends ~= nil
end

local function create(agent, sends)
  agent.sends, agent.generation, agent.may_have_moved = sends, new_token(), true
end

local function kind_of(agent)
  return (agent.name:match('^[^/]*'))
end

local function has_work(agent)
  return agent.running ~= nil or call('EXISTS', key('inbox', agent.name)) == 1
end

---- Indexes ---------------------------------------------------------------------------------------

-- A scope is how the names in an index begin. Each kind is one, and so is each caller's part of a
-- kind, which ends at the first encoded slash. A member is an agent's `since` in 16 digits and then
-- the rest of its name. All scores are 0, so the members are in the order of their bytes.

local CONDITIONS = { 'idle', 'queued', 'running', 'waiting', 'failed' }

local function index_key(condition, scope)
  return key('agents', condition .. ':' .. scope)
end

local function scopes_of(name)
  return { name:match('^[^/]*'), (name:match('^[^/]*/.-%%2F')) }
end

local function member_of(scope, name, since)
  return digits(since) .. name:sub(#scope + 1)
end

local function condition_of(agent)
  if agent.running then
    return call('EXISTS', key('asked', agent.running)) == 1 and 'waiting' or 'running'
  end
  return has_work(agent) and 'queued' or agent.ended == 'failed' and 'failed' or 'idle'
end

local function reindex(agent)
  local name, old, kind = agent.name, agent.stored, kind_of(agent)
  for _, scope in ipairs(scopes_of(name)) do
    if old.since then
      call('ZREM', index_key(old.condition, scope), member_of(scope, name, old.since))
    end
    if agent.since then
      call('ZADD', index_key(agent.condition, scope), 0, member_of(scope, name, agent.since))
    end
  end
  if not old.since then
    call('ZADD', key('names'), 0, name)
    call('SADD', key('kinds'), kind)
  elseif not agent.since then
    call('ZREM', key('names'), name)
    local indexes = map(CONDITIONS, function(condition) return index_key(condition, kind) end)
    if call('EXISTS', unpack(indexes)) == 0 then call('SREM', key('kinds'), kind) end
  end
end

-- An operation sets `may_have_moved` if the agent's condition may be another, and `has_moved` if
-- its `since` must be new in any case.
local function save(agent)
  local old, changed, gone = agent.stored, {}, {}
  if exists(agent) and (agent.may_have_moved or agent.has_moved) then
    agent.condition = condition_of(agent)
    if agent.has_moved or agent.condition ~= old.condition then agent.since = stamp() end
  end
  if agent.since ~= old.since or agent.condition ~= old.condition then reindex(agent) end
  for _, field in ipairs(FIELDS) do
    if agent[field] ~= old[field] then
      if agent[field] then changed[field] = agent[field] else gone[#gone + 1] = field end
      old[field] = agent[field]
    end
  end
  set('agent', agent.name, changed)
  if #gone > 0 then unset('agent', agent.name, unpack(gone)) end
  agent.is_in_use, agent.may_have_moved, agent.has_moved = nil, nil, nil
end

local function save_agents()
  for _, agent in ipairs(in_use) do save(agent) end
  in_use = {}
end

---- Finding agents --------------------------------------------------------------------------------

-- A search has the fields of `ListAgents`, but a list of `conditions`. It finds cursors.

local function comes_first(search, a, b)
  if not search.is_rising then a, b = b, a end
  if a.since ~= b.since then return a.since < b.since end
  return precedes(a.agent, b.agent)
end

local function first_bound(search, scope)
  local cursor = search.cursor
  if not cursor then return search.is_rising and '-' or '+' end
  local name, since = cursor.agent, math.max(0, math.min(cursor.since, 2 ^ 53))
  if starts_with(name, scope) then return '(' .. member_of(scope, name, since) end
  if precedes(scope, name) then return '(' .. digits(since) .. LAST_BYTE end
  return (search.is_rising and '[' or '(') .. digits(since)
end

local function read_index(search, index, bound, count)
  if search.is_rising then return call('ZRANGEBYLEX', index, bound, '+', 'LIMIT', 0, count) end
  return call('ZREVRANGEBYLEX', index, bound, '-', 'LIMIT', 0, count)
end

-- Finds a page of names with this `start` in each index of the scope. Returns nothing if that
-- would pass over more than `patience` other names.
local function find_by_time(search, scope, start, patience)
  local found, rest = {}, start:sub(#scope + 1)
  for _, condition in ipairs(search.conditions) do
    local bound, wanted, step = first_bound(search, scope), search.count, search.count
    while wanted > 0 do
      local members = read_index(search, index_key(condition, scope), bound, step)
      for _, member in ipairs(members) do
        if member:sub(17, 16 + #rest) ~= rest then
          patience = patience - 1
        elseif wanted > 0 then
          local since, name = tonumber(member:sub(1, 16)), scope .. member:sub(17)
          found[#found + 1], wanted = { since = since, agent = name }, wanted - 1
        end
      end
      if #members < step then break end
      if wanted > 0 and patience < 0 then return nil end
      bound, step = '(' .. members[#members], math.min(2 * step, 1000)
    end
  end
  return found
end

local function find_by_name(search, start)
  local found, is_wanted = {}, {}
  for _, condition in ipairs(search.conditions) do is_wanted[condition] = true end
  local names = call('ZRANGEBYLEX', key('names'), '[' .. start, '(' .. start .. LAST_BYTE)
  for _, name in ipairs(names) do
    local condition, since = get('agent', name, 'condition', 'since')
    local place = { since = tonumber(since), agent = name }
    local is_beyond = not search.cursor or comes_first(search, search.cursor, place)
    if is_wanted[condition] and is_beyond then found[#found + 1] = place end
  end
  return found
end

-- To read an agent by its name takes about as long as to pass over this many in an index.
local COST_OF_A_NAME = 5

-- A prefix that is no scope has no index. If it is common, a wider index soon yields a page, and
-- if it is rare, all its names are soon read. The first way is tried for as long as the second
-- would take.
local function find_in_kind(search, kind)
  if search.prefix == '' then return find_by_time(search, kind, kind, 0) end
  local start = kind .. '/' .. search.prefix
  local scope = table.remove(scopes_of(start))
  local names = call('ZLEXCOUNT', key('names'), '[' .. start, '(' .. start .. LAST_BYTE)
  if names == 0 then return {} end
  return find_by_time(search, scope, start, COST_OF_A_NAME * names) or find_by_name(search, start)
end

local function find_agents(search)
  local found = {}
  for _, kind in ipairs(search.kind and { search.kind } or call('SMEMBERS', key('kinds'))) do
    for _, place in ipairs(find_in_kind(search, kind)) do found[#found + 1] = place end
  end
  table.sort(found, function(a, b) return comes_first(search, a, b) end)
  for i = #found, search.count + 1, -1 do found[i] = nil end
  return found
end
