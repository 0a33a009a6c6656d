-- The operations on what running turns wait for: telling, signalling, answering and listing.

function operations.tell(op)
  return tell(agent_named(op.agent), op.control)
end

local function is_listed(handle)
  return not get('handle', handle, 'unlisted')
end

local function oldest_listed(agent)
  if agent.running and is_listed(agent.running) then return agent.running end
  local inbox = key('inbox', agent.name)
  local entry = call('XRANGE', inbox, '-', '+', 'COUNT', 1)[1]
  while entry do
    if is_listed(value_of(entry)) then return value_of(entry) end
    entry = call('XRANGE', inbox, '(' .. entry[1], '+', 'COUNT', 1)[1]
  end
  local delayed = key('delayed', agent.name)
  for place = 0, call('ZCARD', delayed) - 1 do
    local handle = timer_name(call('ZRANGE', delayed, place, place)[1])
    if is_listed(handle) then return handle end
  end
end

local function close_those_due(agent)
  local due = map(ids_due_by(agent.running, now), request_named)
  table.sort(due, function(a, b)
    if a.due ~= b.due then return a.due < b.due end
    return is_listed_before(a, b)
  end)
  for _, asked in ipairs(due) do when_due[DEADLINE](asked.id) end
end

function operations.deliver(op)
  local agent = agent_named(op.agent)
  local handle = oldest_listed(agent)
  if not handle or is_aborting(handle) then return 'absent' end
  if has_control(handle, op.control.id) then return 'given' end
  if call('HLEN', key('controls', handle)) >= request.signal_capacity then return 'full' end
  if agent.running then close_those_due(agent) end
  put_control(agent, handle, op.control)
  return 'given'
end

local function is_due(asked)
  return asked.due ~= nil and asked.due <= now
end

local function answer_early(handle, control)
  local name, state = get('handle', handle, 'agent', 'state')
  if state ~= 'running' or is_aborting(handle) or has_control(handle, control.id) then
    return false
  end
  if call('SISMEMBER', key('closed', handle), control.id) == 1 then return false end
  close_with(agent_named(name), control)
  return true
end

function operations.answer(op)
  if op.role == ACTION then return false end
  local asked = request_named(op.control.id)
  if not asked then return op.early_for ~= nil and answer_early(op.early_for, op.control) end
  if asked.role ~= op.role then return false end
  if is_due(asked) then
    when_due[DEADLINE](asked.id)
    return false
  end
  close_with(agent_named(asked.agent), op.control)
  return true
end

local function page_among(op, candidates, after)
  local page = {}
  for _, asked in ipairs(candidates) do
    local is_wanted = #page < op.count and not is_due(asked)
    for _, filter in ipairs({ 'role', 'agent', unpack(FILTERS) }) do
      is_wanted = is_wanted and (op[filter] or asked[filter]) == asked[filter]
    end
    if is_wanted and precedes(after, place_of(asked.asked_at, asked.id)) then
      page[#page + 1] = with_data(asked)
    end
  end
  return page
end

local function page_of_index(op, after)
  local page, indexes = {}, indexes_of(op)
  local step = limit(math.min(op.count, 1000))
  repeat
    local members = call('ZRANGEBYLEX', indexes[#indexes], '(' .. after, '+', 'LIMIT', 0, step)
    for _, member in ipairs(members) do
      if #page >= op.count then break end
      local asked = request_named(rest_of(member))
      if not is_due(asked) then page[#page + 1] = with_data(asked) end
    end
    after, step = members[#members], 256
  until not after or #page >= op.count
  return page
end

function operations.listrequests(op)
  if op.role == ACTION then return {} end
  local after = op.after and place_of(unpack(op.after)) or ''
  if op.ids then return page_among(op, requests_among(op.ids), after) end
  if not op.agent then return page_of_index(op, after) end
  local handle = agent_named(op.agent).running
  return page_among(op, handle and requests_of(handle) or {}, after)
end
