-- The operations on what running turns wait for: telling, answering and listing.

function operations.tell(op)
  return tell(agent_named(op.agent), op.control)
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
  local after = op.after and place_of(unpack(op.after)) or ''
  if op.ids then return page_among(op, requests_among(op.ids), after) end
  if not op.agent then return page_of_index(op, after) end
  local handle = agent_named(op.agent).running
  return page_among(op, handle and requests_of(handle) or {}, after)
end
