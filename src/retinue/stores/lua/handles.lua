-- The life of a handle: its inbox, its delay, its settlement and its expiry.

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

---- Inboxes ---------------------------------------------------------------------------------------

-- Add the `fields` of a handle, and put it at the end of the inbox.
local function join_inbox(agent, handle, fields)
  fields.slot = call('XADD', key('inbox', agent.name), '*', 'handle', handle)
  set('handle', handle, fields)
  if agent.condition ~= 'waiting' then
    call('ZADD', key('queued', kind_of(agent)), fields.sent_at, handle)
  end
end

local function leave_inbox(agent, handle, slot)
  remove_entry(key('inbox', agent.name), slot)
  call('ZREM', key('queued', kind_of(agent)), handle)
  agent.may_have_moved = true
end

-- Give a send its number, put it in the inbox, and see that the agent is in a queue.
local function arrive(agent, handle, fields, queue)
  offer_to_all(agent)
  agent.sends, agent.may_have_moved = agent.sends + 1, true
  fields.number, fields.sent_at = agent.sends, now
  join_inbox(agent, handle, fields)
  if not fields.unlisted then
    add_known(agent, { handle = handle, number = agent.sends, is_listed = true })
  end
  if not agent.kind then offer(agent, queue) end
  announce_here()
end

---- Delayed sends ---------------------------------------------------------------------------------

-- The agent's own index, `delayed`, has the same members and scores as `timers`.
local DELAY = 's'

local function delay(agent, handle, fields)
  local member = timer(DELAY, handle, fields.sent_at)
  set('handle', handle, fields)
  set_timer(member, fields.due)
  call('ZADD', key('delayed', agent.name), fields.due, member)
  agent.delayed = 1
end

local function end_delay(agent, handle)
  local member = timer(DELAY, handle, tonumber((get('handle', handle, 'sent_at'))))
  unset('handle', handle, 'due')
  cancel_timer(member)
  call('ZREM', key('delayed', agent.name), member)
  if call('EXISTS', key('delayed', agent.name)) == 0 then agent.delayed = nil end
end

local function due_handles(agent, time)
  if not agent.delayed then return {} end
  return map(call('ZRANGEBYSCORE', key('delayed', agent.name), '-inf', time or now), timer_name)
end

local function delayed_handles(agent)
  return due_handles(agent, '+inf')
end

local function admit(handle)
  local name, unlisted = get('handle', handle, 'agent', 'unlisted')
  local agent = agent_named(name)
  end_delay(agent, handle)
  arrive(agent, handle, { unlisted = unlisted }, kind_of(agent))
end

when_due[DELAY] = admit

local function admit_due(agent)
  for _, handle in ipairs(due_handles(agent)) do admit(handle) end
end

-- Returns the agent's running handle, its inbox, and then its delayed sends.
local function unsettled_handles(agent)
  local handles = open_handles(agent)
  for _, handle in ipairs(sorted(delayed_handles(agent))) do handles[#handles + 1] = handle end
  return handles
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

local function settle(agent, changed, ending, has_failed)
  local handle, expires_at = changed.handle, now + request.retention * 1000
  local owned = call('SMEMBERS', key('owned', handle))
  set('handle', handle, {
    state = changed.state,
    outcome = changed.outcome,
    again = ending and ending.again,
    retry = ending and ending.retry,
    failed = has_failed and 1,
    expires_at = expires_at,
  })
  unset('handle', handle, 'payload', 'slot', 'tried')
  notify_watchers(changed)
  drop_requests(agent, handle)
  remove(handle, 'notes', 'controls', 'waits', 'watchers', 'owned', 'closed')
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
  local name, state, due = get('handle', handle, 'agent', 'state', 'due')
  local agent = agent_named(name)
  offer_to_all(agent)
  if due then
    end_delay(agent, handle)
    settle(agent, { handle = handle, state = 'aborted', position = 0, outcome = reason })
    return true
  end
  if state == 'queued' then
    dequeue(agent, handle, 'aborted', reason)
    return true
  end
  drop_requests(agent, handle)
  return state == 'running' and tell(agent, { id = ABORT, data = reason }) ~= nil
end

-- Settle the running turn without its owner, and end the lease. It leaves nothing in `turns`.
local function cut_off(agent)
  local handle = agent.running
  local position = call('LLEN', key('events', handle))
  notify_owner(agent)
  stand_down(agent)
  agent.running = nil
  settle(agent, { handle = handle, state = 'aborted', position = position, outcome = '' })
end

local function delete(agent)
  if agent.running then cut_off(agent) end
  for _, handle in ipairs(delayed_handles(agent)) do abort(handle, '') end
  for _, handle in ipairs(open_handles(agent)) do
    call('ZREM', key('queued', kind_of(agent)), handle)
    settle(agent, { handle = handle, state = 'aborted', position = 0, outcome = '' })
  end
  withdraw(agent)
  for _, settled in ipairs(settled_handles(agent)) do forget_handle(agent, settled.handle) end
  drop_expired(key('failed', kind_of(agent)))
  remove(agent.name, 'agent', 'inbox', 'journal', 'settled', 'turns', 'listed', 'unlisted')
  for _, field in ipairs(FIELDS) do agent[field] = nil end
end
