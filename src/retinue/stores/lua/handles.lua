-- The life of a handle: its inbox, controls, approvals and waits, its settlement and its expiry.
-- The operations on single handles are at the end.

local ABORT = 'abort'

local function is_open(state)
  return state == 'queued' or state == 'running'
end

-- Returns the agent's running handle, and then its queued ones.
local function open_handles(agent)
  local handles = stream_values('inbox', agent.name)
  if agent.running then table.insert(handles, 1, agent.running) end
  return handles
end

-- Returns the agent's settled handles that have not expired, each with its number.
local function settled_handles(agent)
  local found = {}
  for _, handle in ipairs(call('ZRANGE', key('settled', agent.name), 0, -1)) do
    -- One that has expired may since have been posted again, even to another agent.
    local name, state, number = get('handle', handle, 'agent', 'state', 'number')
    if name == agent.name and not is_open(state) then
      found[#found + 1] = { handle = handle, number = tonumber(number) }
    end
  end
  return found
end

---- Controls and approvals ------------------------------------------------------------------------

local function is_aborting(handle)
  return call('HEXISTS', key('controls', handle), ABORT) == 1
end

local function tell(agent, control)
  if not agent.running or is_aborting(agent.running) then return nil end
  put_item(key('controls', agent.running), control.id, control.data)
  notify_owner(agent)
  return agent.running
end

local function add_approval(handle, approval, asked_at)
  if put_item(key('approvals'), approval.id, approval.data) then
    set('askers', nil, { [approval.id] = handle })
    set('asked_at', nil, { [approval.id] = asked_at })
    call('SADD', key('asked', handle), approval.id)
  end
end

local function drop_approval(agent, handle, id)
  if call('SREM', key('asked', handle), id) == 1 then
    for _, role in ipairs({ 'approvals', 'askers', 'asked_at' }) do unset(role, nil, id) end
    agent.may_have_moved = true
  end
end

local function drop_approvals(agent, handle)
  for _, id in ipairs(call('SMEMBERS', key('asked', handle))) do
    drop_approval(agent, handle, id)
  end
end

-- They go by time, because those that were imported did not arrive in that order.
local function list_approvals(ids, containing)
  local found, places = list_items(key('approvals'), ids, containing), {}
  for i, item in ipairs(found) do
    item.asked_at, places[item] = tonumber((get('asked_at', nil, item.id))), i
  end
  table.sort(found, function(a, b)
    if a.asked_at ~= b.asked_at then return a.asked_at < b.asked_at end
    return places[a] < places[b]
  end)
  return found
end

---- Inboxes ---------------------------------------------------------------------------------------

-- Add the `fields` of a handle, and put it at the end of the inbox.
local function join_inbox(agent, handle, fields)
  fields.slot = call('XADD', key('inbox', agent.name), '*', 'handle', handle)
  set('handle', handle, fields)
  call('ZADD', key('queued', kind_of(agent)), fields.sent_at, handle)
end

local function leave_inbox(agent, handle, slot)
  remove_entry(key('inbox', agent.name), slot)
  call('ZREM', key('queued', kind_of(agent)), handle)
  agent.may_have_moved = true
end

---- Expiry ----------------------------------------------------------------------------------------

local function drop_expired(index)
  call('ZREMRANGEBYSCORE', index, '-inf', now_ms - 1)
end

-- An index by expiry sheds what has expired as it grows, and expires with its last handle.
local function add_expiring(index, handle, expiry)
  drop_expired(index)
  call('ZADD', index, expiry, handle)
  call('PEXPIREAT', index, math.max(expiry, call('PEXPIRETIME', index)))
end

local function expire(agent, handle, expires_at, has_failed)
  local expiry = math.floor(expires_at / 1000)
  add_expiring(key('settled', agent.name), handle, expiry)
  if has_failed then add_expiring(key('failed', kind_of(agent)), handle, expiry) end
  call('PEXPIREAT', key('events', handle), expiry)
  call('PEXPIREAT', key('handle', handle), expiry)
end

-- Remove a settled handle before its time.
local function forget_handle(agent, handle)
  remove(handle, 'handle', 'events')
  call('ZREM', key('settled', agent.name), handle)
  call('ZREM', key('failed', kind_of(agent)), handle)
end

---- Settlement ------------------------------------------------------------------------------------

-- Settling a handle aborts those that it owns, and aborting one may settle it.
local abort

local function settle(agent, changed, again, has_failed)
  local handle, expires_at = changed.handle, now + request.retention * 1000
  local owned = call('SMEMBERS', key('owned', handle))
  set('handle', handle, {
    state = changed.state,
    outcome = changed.outcome,
    again = again,
    failed = has_failed and 1,
    expires_at = expires_at,
  })
  unset('handle', handle, 'payload', 'slot', 'tried')
  notify_watchers(changed)
  drop_approvals(agent, handle)
  remove(handle, 'notes', 'controls', 'waits', 'watchers', 'owned')
  expire(agent, handle, expires_at, has_failed)
  for _, child in ipairs(owned) do
    if is_open(get('handle', child, 'state')) then abort(child, '') end
  end
end

-- What an open handle says of its turn.
local function open_turn(handle)
  local number, unlisted, started_at = get('handle', handle, 'number', 'unlisted', 'started_at')
  return {
    handle = handle,
    number = tonumber(number),
    is_listed = not unlisted,
    started_at = tonumber(started_at),
  }
end

-- Put a turn that has ended in the transcript. The `fields` are as for `put_turn`.
local function record(agent, turn, fields)
  turn.ended_at, turn.input = now, not turn.entry and get('handle', turn.handle, 'payload')
  if turn.is_listed then agent.ended = turn.status else add_known(agent, turn) end
  put_turn(agent, turn, fields)
  agent.has_moved = true
end

-- Settle a handle that never ran. Only one that is aborted leaves a turn.
local function dequeue(agent, handle, state, outcome)
  local turn = open_turn(handle)
  if turn.is_listed and state == 'aborted' then
    turn.status, turn.summary = state, outcome
    record(agent, turn)
  elseif turn.is_listed then
    drop_known(agent, turn)
  end
  leave_inbox(agent, handle, get('handle', handle, 'slot'))
  if not has_work(agent) then withdraw(agent) end
  settle(agent, { handle = handle, state = state, position = 0, outcome = outcome })
end

function abort(handle, reason)
  local name, state = get('handle', handle, 'agent', 'state')
  local agent = agent_named(name)
  offer_to_all(agent)
  if state == 'queued' then
    dequeue(agent, handle, 'aborted', reason)
    return true
  end
  drop_approvals(agent, handle)
  return state == 'running' and tell(agent, { id = ABORT, data = reason }) ~= nil
end

-- Settle the running turn without its owner, and end the lease. It leaves nothing in `turns`.
local function cut_off(agent)
  local handle = agent.running
  local position = call('LLEN', key('events', handle))
  notify_owner(agent)
  agent.running = nil
  withdraw(agent)
  settle(agent, { handle = handle, state = 'aborted', position = position, outcome = '' })
end

---- Waits -----------------------------------------------------------------------------------------

local function awaited_by(name)
  local running, names = agent_named(name).running, {}
  for _, handle in ipairs(running and call('HVALS', key('waits', running)) or {}) do
    local needed, state = get('handle', handle, 'agent', 'state')
    if is_open(state) then names[#names + 1] = needed end
  end
  return sorted(names)
end

-- Returns the agents of the cycle that a wait by `waiter` on `target` would close, if any.
local function cycle(waiter, target)
  local reached_from, pending = { [target] = waiter }, { target }
  while #pending > 0 and not reached_from[waiter] do
    local agent = table.remove(pending)
    for _, needed in ipairs(awaited_by(agent)) do
      if not reached_from[needed] then
        reached_from[needed], pending[#pending + 1] = agent, needed
      end
    end
  end
  if not reached_from[waiter] then return {} end
  local agents, agent = { waiter }, reached_from[waiter]
  while agent ~= waiter do
    table.insert(agents, 2, agent)
    agent = reached_from[agent]
  end
  return agents
end

---- The operations --------------------------------------------------------------------------------

-- Take a handle's settlement back, so that it can run again.
local function unsettle(agent, handle)
  local turn = open_turn(handle)
  if turn.is_listed and number_of(agent, handle) == turn.number then
    drop_known(agent, turn)
    turn.is_listed = false
    add_known(agent, turn)
  end
  forget_handle(agent, handle)
end

-- With `tried`, the handle is queued anew.
local function enqueue(op, tried)
  local agent, handle = agent_named(op.agent), op.handle
  if op.bounded and agent.entry and call('XLEN', key('inbox', op.agent)) >= request.capacity then
    return false
  end
  if tried then unsettle(agent_named(get('handle', handle, 'agent')), handle) end
  if not exists(agent) then create(agent, 0) end
  offer_to_all(agent)
  agent.sends, agent.may_have_moved = agent.sends + 1, true
  join_inbox(agent, handle, {
    agent = agent.name,
    state = 'queued',
    number = agent.sends,
    fingerprint = op.fingerprint,
    payload = op.payload,
    sent_at = now,
    unlisted = not op.is_listed and 1,
    tried = tried,
  })
  if op.is_listed then
    add_known(agent, { handle = handle, number = agent.sends, is_listed = true })
  end
  if not agent.entry then offer(agent, op.kind) end
  announce_here()
  return true
end

function operations.post(op)
  local waiter = op.waiter
  if waiter and not holder(waiter.lease) then return { status = 'stale' } end
  local known, fingerprint, again = get('handle', op.handle, 'state', 'fingerprint', 'again')
  local tried = op.repeats and again
  if known and fingerprint ~= op.fingerprint then return { status = 'conflict' } end
  if known and not is_open(known) and not tried then return { status = 'known' } end
  local agents = waiter and cycle(waiter.lease.agent, op.agent) or {}
  if #agents > 0 then return { status = 'deadlock', cycle = agents } end
  if (tried or not known) and not enqueue(op, tried) then return { status = 'full' } end
  call('SADD', key('watchers', op.handle), request.process)
  if waiter then
    call('HSETNX', key('waits', waiter.lease.handle), waiter.id, op.handle)
    call('SADD', key('owned', waiter.lease.handle), op.handle)
  end
  if known then return { status = tried and 'again' or 'known' } end
  return { status = 'new', running = op.control and tell(agent_named(op.agent), op.control) }
end

function operations.wait(op)
  local lease = op.waiter.lease
  local target, state = get('handle', op.handle, 'agent', 'state')
  if not is_open(state) or not holder(lease) then return {} end
  local agents = cycle(lease.agent, target)
  if #agents == 0 then call('HSETNX', key('waits', lease.handle), op.waiter.id, op.handle) end
  return agents
end

function operations.unwait(op)
  if holder(op.waiter.lease) then unset('waits', op.waiter.lease.handle, op.waiter.id) end
end

function operations.read(op)
  local agent, state, outcome = get('handle', op.handle, 'agent', 'state', 'outcome')
  if not agent then return nil end
  if is_open(state) then call('SADD', key('watchers', op.handle), request.process) end
  local events = list_values('events', op.handle, op.since)
  return { agent = agent, state = state, events = events, outcome = bytes(outcome) }
end

function operations.abort(op)
  local aborted = {}
  for _, handle in ipairs(op.handle and { op.handle } or open_handles(agent_named(op.agent))) do
    if get('handle', handle, 'agent') == op.agent and abort(handle, op.reason) then
      aborted[#aborted + 1] = handle
    end
  end
  return aborted
end

function operations.tell(op)
  return tell(agent_named(op.agent), op.control)
end

function operations.pending(op)
  return map(list_approvals(op.ids, op.containing), function(item) return item.data end)
end

function operations.running(op)
  return agent_named(op.agent).running
end

function operations.decide(op)
  local handle = get('askers', nil, op.control.id)
  if not handle then return false end
  local agent = agent_named(get('handle', handle, 'agent'))
  drop_approval(agent, handle, op.control.id)
  tell(agent, op.control)
  return true
end
