-- The operations that a worker makes on the turns that it runs. `ops.py` says what each must do.

local function start_turn(agent)
  local first = call('XRANGE', key('inbox', agent), '-', '+', 'COUNT', 1)[1]
  remove_entry(key('inbox', agent), first[1])
  set('handle', value_of(first), 'state', 'running')
  return value_of(first)
end

local function lease(agent)
  local running, old_token, generation = get('agent', agent, 'running', 'token', 'generation')
  local handle, token = running or start_turn(agent), call('HINCRBY', key('meta'), 'token', 1)
  generation = tonumber(generation) or token
  set('agent', agent, 'running', handle, 'generation', generation)
  set('agent', agent, 'token', token, 'owner', request.process)
  extend(agent)
  remove(handle, 'waits')
  return {
    lease = { agent = agent, handle = handle, token = token },
    payload = bytes(get('handle', handle, 'payload')),
    crashed = old_token ~= false,
    generation = generation,
    length = call('XLEN', key('journal', agent)),
    notes = map(call('LRANGE', key('notes', handle), 0, -1), bytes),
    controls = list_items(key('controls', handle)),
  }
end

function operations.claim(op)
  local claims, size = {}, 0
  for agent in claimable(op.kind, op.count) do
    claims[#claims + 1] = lease(agent)
    size = size + #claims[#claims].payload[1]
    if size >= request.batch_bytes then break end
  end
  return claims
end

function operations.renew(op)
  if not holds(op.lease) then return nil end
  extend(op.lease.agent)
  return list_items(key('controls', op.lease.handle))
end

local function write_journal(op)
  local agent, entry = op.lease.agent, op.entry
  if op.settlement and op.settlement.rewrite then
    entry = op.settlement.rewrite
    remove(agent, 'journal')
    set('agent', agent, 'generation', op.lease.token)
  end
  local journal = key('journal', agent)
  if entry then call('XADD', journal, call('XLEN', journal) + 1, 'entry', entry) end
end

local function write_items(op)
  local handle = op.lease.handle
  if op.note then call('RPUSH', key('notes', handle), op.note) end
  for _, asked in ipairs(op.asked) do
    if not is_aborting(handle) and put_item(key('approvals'), asked.id, asked.data) then
      set('askers', nil, asked.id, handle)
      call('SADD', key('asked', handle), asked.id)
    end
  end
  for _, id in ipairs(op.withdrawn) do drop_approval(handle, id) end
  for _, control in ipairs(op.absorbed) do
    unset('controls', handle, control.id)
    local agent, state = get('handle', control.id, 'agent', 'state')
    if agent == op.lease.agent and state == 'queued' then
      dequeue(agent, control.id, 'done', control.data)
    end
  end
end

local function release(agent, handle)
  remove(handle, 'waits')
  local kind = withdraw(agent)
  if has_work(agent) then offer(agent, kind) end
  announce_here()
end

function operations.write(op)
  if not holds(op.lease) then return false end
  local agent, handle, ending = op.lease.agent, op.lease.handle, op.settlement
  local position = call('LLEN', key('events', handle))
  local changed = { handle = handle, state = 'running', position = position, live = op.live }
  write_journal(op)
  write_items(op)
  for _, event in ipairs(op.events) do call('RPUSH', key('events', handle), event) end
  if ending then unset('agent', agent, 'running') end
  if ending or op.release then release(agent, handle) end
  if ending then
    changed.state, changed.outcome = ending.state, ending.outcome
    settle(agent, changed)
  elseif op.live then
    notify_watchers(changed)
  end
  return true
end
