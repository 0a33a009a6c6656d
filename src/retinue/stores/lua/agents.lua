-- The record of each agent.
--
-- A record is read once in a batch. An operation changes it as a table, and `save_agents` then
-- writes what differs. All its values are short, so that the server keeps the hash compact.
--
-- kind, entry           its queue, and its entry there, while it has work
-- parked                1 while its turn is parked; see parking.lua
-- delayed               1 while it has a delayed send
-- running               the handle of its open turn
-- token, owner, writes  its lease, and the number of writes under it
-- sends                 the last number that was given out; only an absent agent has none
-- through, context      the numbers of the last turn with an entry, and the last with a context
-- generation, since, condition, ended and journal_of are as in `ops.py`.
local FIELDS = {
  'kind', 'entry', 'running', 'owner', 'condition', 'ended',
  'token', 'writes', 'sends', 'through', 'context', 'generation', 'since', 'journal_of',
  'parked', 'delayed',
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
  return (split_name(agent.name))
end

local function is_open(state)
  return state == 'queued' or state == 'running'
end

local function inbox_length(agent)
  return agent.kind and call('XLEN', key('inbox', agent.name)) or 0
end

local function has_work(agent)
  return agent.running ~= nil or call('EXISTS', key('inbox', agent.name)) == 1
end

local function condition_of(agent)
  if agent.running then
    local is_waiting = agent.parked or call('EXISTS', key('asked', agent.running)) == 1
    return is_waiting and 'waiting' or 'running'
  end
  return has_work(agent) and 'queued' or agent.ended == 'failed' and 'failed' or 'idle'
end

-- The kind's `queued` set leaves out the sends behind a turn that waits, which need no worker.
local function recount_inbox(agent)
  local queued = key('queued', kind_of(agent))
  for _, handle in ipairs(stream_values('inbox', agent.name)) do
    if agent.condition == 'waiting' then
      call('ZREM', queued, handle)
    else
      call('ZADD', queued, get('handle', handle, 'sent_at'), handle)
    end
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
  if (agent.condition == 'waiting') ~= (old.condition == 'waiting') then recount_inbox(agent) end
  if agent.since ~= old.since or group_of(agent) ~= group_of(old) then
    reindex(agent.name, old, agent)
  end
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
