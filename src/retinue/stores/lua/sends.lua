-- The operations that any process makes on single sends, and the waits between turns.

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

local function is_full(agent, is_delayed)
  local count = is_delayed and call('ZCARD', key('delayed', agent.name)) or inbox_length(agent)
  return count >= request.capacity
end

-- With `tried`, the handle is queued anew.
local function enqueue(op, tried)
  local agent, handle = agent_named(op.agent), op.handle
  local due = op.delay and due_in(op.delay) or math.min(op.at or 0, due_in(CENTURY))
  admit_due(agent)
  if op.bounded and is_full(agent, due > now) then return false end
  if tried then unsettle(agent_named(get('handle', handle, 'agent')), handle) end
  if not exists(agent) then create(agent, 0) end
  if op.follows then unset('handle', op.follows, 'again') end
  local fields = {
    agent = agent.name,
    state = 'queued',
    fingerprint = op.fingerprint,
    payload = op.payload,
    unlisted = not op.is_listed and 1,
    tried = tried,
  }
  if due > now then
    fields.number, fields.sent_at, fields.due = 0, stamp(), due
    delay(agent, handle, fields)
  else
    arrive(agent, handle, fields, op.kind)
  end
  return true
end

local function has_moved_on(agent, handle)
  local latest = last_known(agent, 'listed', 1)[1]
  return not latest or latest.handle ~= handle or has_work(agent) or #due_handles(agent) > 0
end

function operations.post(op)
  local waiter = op.waiter
  if op.follows and has_moved_on(agent_named(op.agent), op.follows) then
    return { status = 'moved' }
  end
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
  local agent, state, outcome, retry =
    get('handle', op.handle, 'agent', 'state', 'outcome', 'retry')
  if not agent then return nil end
  if is_open(state) then call('SADD', key('watchers', op.handle), request.process) end
  local events = list_values('events', op.handle, op.since)
  outcome, retry = bytes(outcome), bytes(retry)
  return { agent = agent, state = state, events = events, outcome = outcome, retry = retry }
end

function operations.abort(op)
  local aborted, all_of = {}, op.spares_delayed and open_handles or unsettled_handles
  local handles = op.handle and { op.handle } or all_of(agent_named(op.agent))
  for _, handle in ipairs(handles) do
    if get('handle', handle, 'agent') == op.agent and abort(handle, op.reason) then
      aborted[#aborted + 1] = handle
    end
  end
  return aborted
end

function operations.running(op)
  return agent_named(op.agent).running
end

function operations.readopen(op)
  local turns = {}
  for _, handle in ipairs(op.handles) do
    local name, state = get('handle', handle, 'agent', 'state')
    if state == 'running' then
      local journal, notes = journal_of(agent_named(name)), list_values('notes', handle)
      turns[#turns + 1] = { handle = handle, journal = journal, notes = notes }
    end
  end
  return turns
end
