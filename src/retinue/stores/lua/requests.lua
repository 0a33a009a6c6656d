-- What a running turn is told and what it asks for: its controls and its requests.

local ABORT, DEADLINE, ACTION = 'abort', 'd', 'action'

---- Controls --------------------------------------------------------------------------------------

local function has_control(handle, id)
  return call('HEXISTS', key('controls', handle), id) == 1
end

local function is_aborting(handle)
  return has_control(handle, ABORT)
end

-- For an open handle that is not being aborted.
local function put_control(agent, handle, control)
  put_item(key('controls', handle), control.id, control.data)
  if handle ~= agent.running then return end
  notify_owner(agent)
  wake(agent)
end

local function tell(agent, control)
  if not agent.running or is_aborting(agent.running) then return nil end
  put_control(agent, agent.running, control)
  return agent.running
end

---- The indexes of requests -----------------------------------------------------------------------

-- There is an index for each role and each mix of these filters, so a page reads nothing in vain.
-- A member is `asked_at` in 16 digits and then the id. All scores are 0.
local FILTERS = { 'kind', 'tool', 'owner' }

local function narrowed(index, filter, value)
  return index .. '&' .. filter .. '=' .. value:gsub('[%%&]', { ['%'] = '%25', ['&'] = '%26' })
end

local function indexes_of(asked)
  if asked.role == ACTION then return {} end
  local indexes = { key('requests', asked.role) }
  for _, filter in ipairs(FILTERS) do
    for i = 1, asked[filter] and #indexes or 0 do
      indexes[#indexes + 1] = narrowed(indexes[i], filter, asked[filter])
    end
  end
  return indexes
end

local function place_of(asked_at, id)
  return asked_at < 0 and '' or digits(math.min(asked_at, 2 ^ 53)) .. id
end

---- Opening and closing ---------------------------------------------------------------------------

-- All of an open request but its data.
local function request_named(id)
  local name, role, asked_at, tool, owner, due =
    get('request', id, 'agent', 'role', 'asked_at', 'tool', 'owner', 'due')
  return name and {
    id = id,
    agent = name,
    kind = (split_name(name)),
    role = role,
    asked_at = tonumber(asked_at),
    tool = tool,
    owner = owner or nil,
    due = tonumber(due),
  }
end

local function open_request(agent, asked)
  if call('EXISTS', key('request', asked.id)) == 1 then return end
  local due = asked.timeout and due_in(asked.timeout) or asked.due
  set('request', asked.id, {
    agent = agent.name,
    role = asked.role,
    data = asked.data,
    asked_at = asked.asked_at,
    tool = asked.tool,
    owner = asked.owner,
    due = due,
  })
  call('ZADD', key('asked', agent.running), due or '+inf', asked.id)
  asked.kind = kind_of(agent)
  for _, index in ipairs(indexes_of(asked)) do
    call('ZADD', index, 0, place_of(asked.asked_at, asked.id))
  end
  if due then set_timer(timer(DEADLINE, asked.id, asked.asked_at), due) end
end

-- This does nothing unless the turn `handle` has a request with that id. Returns its role.
local function drop_request(agent, handle, id)
  if call('ZREM', key('asked', handle), id) == 0 then return end
  local asked = request_named(id)
  for _, index in ipairs(indexes_of(asked)) do call('ZREM', index, place_of(asked.asked_at, id)) end
  if asked.due then cancel_timer(timer(DEADLINE, id, asked.asked_at)) end
  remove(id, 'request')
  agent.may_have_moved = true
  return asked.role
end

local function ids_due_by(handle, time)
  return call('ZRANGEBYSCORE', key('asked', handle), '-inf', time)
end

local function drop_requests(agent, handle)
  for _, id in ipairs(ids_due_by(handle, '+inf')) do drop_request(agent, handle, id) end
end

local function close_request(agent, id)
  local role = drop_request(agent, agent.running, id)
  if role ~= ACTION then call('SADD', key('closed', agent.running), id) end
end

local function close_with(agent, control)
  close_request(agent, control.id)
  tell(agent, control)
end

when_due[DEADLINE] = function(id)
  close_with(agent_named((get('request', id, 'agent'))), { id = id, data = '' })
end

---- Lists -----------------------------------------------------------------------------------------

local function with_data(asked)
  asked.data, asked.agent, asked.kind = bytes((get('request', asked.id, 'data'))), nil, nil
  return asked
end

local function is_listed_before(a, b)
  if a.asked_at ~= b.asked_at then return a.asked_at < b.asked_at end
  return precedes(a.id, b.id)
end

-- The open requests among these ids, each once, in the order of their indexes.
local function requests_among(ids)
  local found, is_found = {}, {}
  for _, id in ipairs(ids) do
    found[#found + 1], is_found[id] = not is_found[id] and request_named(id) or nil, true
  end
  table.sort(found, is_listed_before)
  return found
end

local function requests_of(handle)
  return requests_among(ids_due_by(handle, '+inf'))
end
