#!lua flags=no-cluster
-- The operations of a Valkey or Redis store. `ops.py` says what each must do. One call runs one
-- batch, and the code that does so is at the end, since Lua needs a function before its first use.
--
-- A script does not roll back. With the first line above, a server that is full or read-only
-- refuses the script before it starts, and does not stop it for memory afterwards.
--
-- These are the keys. Each name follows the prefix and a colon.
--
-- meta             hash    format, token (the last one), order (of items), clock:KIND (last seen),
--                          searched:KIND (when no lease had lapsed)
-- work:KIND        stream  one entry for each agent that has work; see Leases
-- agent:AGENT      hash    kind (its queue), entry (in work), running, token, owner, writes (under
--                          that token), generation, latest (send)
-- recent           zset    the agents that were last sent to, in that order
-- inbox:AGENT      stream  its queued handles
-- journal:AGENT    stream  the entry at position N has the id N+1
-- settled:AGENT    zset    its settled handles, by expiry, so that Delete can find them
-- handle:HANDLE    hash    agent, state, fingerprint; payload, slot (in inbox) and tried (its
--                          last again), or outcome and again
-- events:HANDLE    list    expires with the handle
-- approvals        items   the requests that wait, by id
-- askers           hash    the handle of each of those
-- batch:PROCESS    hash    its last batch's number and reply; expires
--
-- A handle has these only until it settles: notes (list), controls (items), waits (hash of the
-- awaited handle by id), and the sets watchers, owned and asked.

---- MessagePack -----------------------------------------------------------------------------------

-- Answers and notices are packed here, because the server's packer cannot tell bytes from text.

local Bytes = {}

local function bytes(data)
  return data and setmetatable({ data }, Bytes) or nil
end

local function map(list, change)
  local changed = {}
  for i, item in ipairs(list) do changed[i] = change(item) end
  return changed
end

local function packed_list(packed)
  return struct.pack('>BI4', 0xdd, #packed) .. table.concat(packed)
end

local function pack(value)
  if type(value) ~= 'table' then return cmsgpack.pack(value) end
  if getmetatable(value) == Bytes then return struct.pack('>BI4', 0xc6, #value[1]) .. value[1] end
  if value[1] ~= nil or next(value) == nil then return packed_list(map(value, pack)) end
  local fields = {}
  for name, field in pairs(value) do fields[#fields + 1] = pack(name) .. pack(field) end
  return struct.pack('>BI2', 0xde, #fields) .. table.concat(fields)
end

---- The request and the keys ----------------------------------------------------------------------

local call = redis.call
local request = cmsgpack.unpack(ARGV[1])

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000) -- All times are in milliseconds.

local function key(role, name)
  return request.prefix .. ':' .. role .. (name and ':' .. name or '')
end

local function get(role, name, ...)
  return unpack(call('HMGET', key(role, name), ...))
end

local function set(role, name, ...)
  call('HSET', key(role, name), ...)
end

local function unset(role, name, ...)
  call('HDEL', key(role, name), ...)
end

local function remove(name, ...)
  call('UNLINK', unpack(map({ ... }, function(role) return key(role, name) end)))
end

-- Items are a hash that keeps its order: each value starts with a number of eight bytes.
local function put_item(items, id, data)
  local order = struct.pack('>d', call('HINCRBY', key('meta'), 'order', 1))
  return call('HSETNX', items, id, order .. data) == 1
end

-- With `ids` only those are read, and with `containing` only those that hold it are listed.
local function list_items(items, ids, containing)
  local flat, found = ids and {} or call('HGETALL', items), {}
  for i, id in ipairs(ids or {}) do
    flat[2 * i - 1], flat[2 * i] = id, call('HGET', items, id)
  end
  for i = 1, #flat, 2 do
    local value = flat[i + 1]
    if value and value:find(containing or '', 9, true) then
      found[#found + 1] = { id = flat[i], order = struct.unpack('>d', value), data = value:sub(9) }
    end
  end
  table.sort(found, function(a, b) return a.order < b.order end)
  return map(found, function(item) return { id = item.id, data = bytes(item.data) } end)
end

-- The entries of all our streams have one field.
local function value_of(entry)
  return entry[2][2]
end

local function stream_values(stream, first)
  return map(call('XRANGE', stream, first, '+'), value_of)
end

---- Notices ---------------------------------------------------------------------------------------

-- Other processes get their notices by pub/sub. This one gets its own in the reply.

local own_notices, announced = {}, {}

local function notify(process, notice)
  if process == request.process then
    own_notices[#own_notices + 1] = notice
  elseif process then
    call('PUBLISH', request.channel .. ':' .. process, pack(notice))
  end
end

local function notify_watchers(changed)
  changed.notice = 'changed'
  changed.live, changed.outcome = bytes(changed.live), bytes(changed.outcome)
  for _, process in ipairs(call('SMEMBERS', key('watchers', changed.handle))) do
    notify(process, changed)
  end
end

local function notify_owner(agent)
  notify(get('agent', agent, 'owner'), { notice = 'told', agent = agent })
end

local function announce_here()
  if not announced.here then notify(request.process, { notice = 'ready' }) end
  announced.here = true
end

local function announce_everywhere()
  if not announced.everywhere then call('PUBLISH', request.channel, request.process) end
  announced.everywhere = true
end

---- Leases ----------------------------------------------------------------------------------------

-- An agent that has work has one entry in its kind's stream. While the group has that entry
-- pending, the agent is leased. All workers read as one consumer, so the dead leave nothing.

local GROUP, CONSUMER = 'workers', 'any'

-- A lease runs out when its entry has been idle for this long. Each renewal sets the idle time to
-- one lease short of it, so the owner's setting counts, and not that of whoever claims next.
local LAPSE = 365 * 24 * 3600 * 1000

local function offer(agent, kind)
  local work = key('work', kind)
  if call('EXISTS', work) == 0 then call('XGROUP', 'CREATE', work, GROUP, 0, 'MKSTREAM') end
  set('agent', agent, 'kind', kind, 'entry', call('XADD', work, '*', 'agent', agent))
  announce_everywhere()
end

local function remove_entry(stream, id)
  call('XDEL', stream, id)
  if call('XLEN', stream) == 0 then call('DEL', stream) end
end

-- End the agent's lease or its offer. Returns its queue.
local function withdraw(agent)
  local kind, entry = get('agent', agent, 'kind', 'entry')
  if entry then
    call('XACK', key('work', kind), GROUP, entry)
    remove_entry(key('work', kind), entry)
    unset('agent', agent, 'entry', 'token', 'owner', 'writes')
  end
  return kind
end

local function has_work(agent)
  return get('agent', agent, 'running') or call('EXISTS', key('inbox', agent)) == 1
end

local function kind_of(queue)
  return (queue:match('^[^@]*'))
end

-- Move an agent that has no live lease from the queue of a place to that of its kind.
local function offer_to_all(agent)
  local queue, entry, token = get('agent', agent, 'kind', 'entry', 'token')
  if not entry or queue == kind_of(queue) then return end
  local work = key('work', queue)
  if token and #call('XPENDING', work, GROUP, 'IDLE', LAPSE, entry, entry, 1) == 0 then return end
  offer(agent, kind_of(withdraw(agent)))
  announce_here()
end

local function end_lease_in(length, queue, entry)
  local idle = math.max(LAPSE - length, 0)
  call('XCLAIM', key('work', queue), GROUP, CONSUMER, 0, entry, 'IDLE', idle, 'JUSTID')
end

local followed = {}

-- After the clock has stepped back, no lease may outlast its own length from now.
local function follow_the_clock(queue)
  if followed[queue] then return end
  followed[queue] = true
  local work, before = key('work', queue), tonumber((get('meta', nil, 'clock:' .. queue))) or now
  set('meta', nil, 'clock:' .. queue, now)
  if before <= now then return end
  for _, pending in ipairs(call('XPENDING', work, GROUP, '-', '+', call('XLEN', work))) do
    local entry, idle = pending[1], pending[3]
    local owner = get('agent', value_of(call('XRANGE', work, entry, entry)[1]), 'owner')
    local length = (tonumber((owner or ''):match('%+(.*)') or '') or math.huge) * 1000
    if LAPSE - idle > length then end_lease_in(math.ceil(length), queue, entry) end
  end
end

local function extend(agent)
  local queue, entry = get('agent', agent, 'kind', 'entry')
  follow_the_clock(queue)
  end_lease_in(request.lease, queue, entry)
end

-- A search for lapsed leases reads every lease. So when there are many, a search that found none
-- is not repeated for a moment.
local MANY_LEASES, SEARCH_HOLDS = 500, 250

local function lapsed_leases(queue, count)
  local work, field = key('work', queue), 'searched:' .. queue
  local leases = call('XPENDING', work, GROUP)[1]
  if leases == 0 then return {} end
  follow_the_clock(queue)
  local searched = leases > MANY_LEASES and (tonumber((get('meta', nil, field))) or 0)
  if searched and math.abs(now - searched) < SEARCH_HOLDS then return {} end
  -- This avoids XAUTOCLAIM, which looks at only ten entries for each that it is asked for.
  local lapsed = call('XPENDING', work, GROUP, 'IDLE', LAPSE, '-', '+', count)
  if searched and #lapsed == 0 then set('meta', nil, field, now) end
  return lapsed
end

-- Iterates over up to `count` agents: those whose lease ran out, and then those that have waited
-- longest. Each must be leased before the next is asked for.
local function claimable(kind, count)
  local work, taken = key('work', kind), 0
  if count < 1 or call('EXISTS', work) == 0 then return function() end end
  local lapsed = lapsed_leases(kind, count)
  return function()
    taken = taken + 1
    local id = lapsed[taken] and lapsed[taken][1]
    if id then return value_of(call('XRANGE', work, id, id)[1]) end
    local fresh = taken <= count
      and call('XREADGROUP', 'GROUP', GROUP, CONSUMER, 'COUNT', 1, 'STREAMS', work, '>')
    return fresh and value_of(fresh[1][2][1]) or nil
  end
end

local function holds(lease)
  return tonumber((get('agent', lease.agent, 'token'))) == lease.token
end

---- Handles ---------------------------------------------------------------------------------------

local ABORT = 'abort'

local function is_open(state)
  return state == 'queued' or state == 'running'
end

local function is_aborting(handle)
  return call('HEXISTS', key('controls', handle), ABORT) == 1
end

local function tell(agent, control)
  local running = get('agent', agent, 'running')
  if not running or is_aborting(running) then return nil end
  put_item(key('controls', running), control.id, control.data)
  notify_owner(agent)
  return running
end

local function drop_approval(handle, id)
  if call('SREM', key('asked', handle), id) == 1 then
    unset('approvals', nil, id)
    unset('askers', nil, id)
  end
end

local function drop_approvals(handle)
  for _, id in ipairs(call('SMEMBERS', key('asked', handle))) do drop_approval(handle, id) end
end

local function expire(agent, handle)
  local settled, expiry = key('settled', agent), now + request.retention
  call('ZREMRANGEBYSCORE', settled, '-inf', now - 1)
  call('ZADD', settled, expiry, handle)
  call('PEXPIREAT', settled, math.max(expiry, call('PEXPIRETIME', settled)))
  call('PEXPIREAT', key('events', handle), expiry)
  call('PEXPIREAT', key('handle', handle), expiry)
end

-- Settling a handle aborts those that it owns, and aborting one may settle it.
local abort

local function settle(agent, changed, again)
  local handle = changed.handle
  local owned = call('SMEMBERS', key('owned', handle))
  set('handle', handle, 'state', changed.state, 'outcome', changed.outcome)
  unset('handle', handle, 'payload', 'slot', 'tried')
  if again then set('handle', handle, 'again', again) end
  notify_watchers(changed)
  drop_approvals(handle)
  remove(handle, 'notes', 'controls', 'waits', 'watchers', 'owned')
  expire(agent, handle)
  for _, child in ipairs(owned) do abort(child, '') end
end

-- Settle a handle that never ran.
local function dequeue(agent, handle, state, outcome)
  remove_entry(key('inbox', agent), get('handle', handle, 'slot'))
  if not has_work(agent) then withdraw(agent) end
  settle(agent, { handle = handle, state = state, position = 0, outcome = outcome })
end

function abort(handle, reason)
  local agent, state = get('handle', handle, 'agent', 'state')
  if agent then offer_to_all(agent) end
  if state == 'queued' then
    dequeue(agent, handle, 'aborted', reason)
    return true
  end
  drop_approvals(handle)
  return state == 'running' and tell(agent, { id = ABORT, data = reason }) ~= nil
end

-- Returns the agent's running handle, and then its queued ones.
local function open_handles(agent)
  local handles, running = stream_values(key('inbox', agent), '-'), get('agent', agent, 'running')
  if running then table.insert(handles, 1, running) end
  return handles
end

local function awaited_by(agent)
  local running, agents = get('agent', agent, 'running'), {}
  for _, handle in ipairs(running and call('HVALS', key('waits', running)) or {}) do
    local needed, state = get('handle', handle, 'agent', 'state')
    if is_open(state) then agents[#agents + 1] = needed end
  end
  table.sort(agents)
  return agents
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

---- The operations that any process makes ---------------------------------------------------------

-- The key of each is the name of its class in `ops.py`, in lower case.
local operations = {}

local function note_recent(agent, handle)
  set('agent', agent, 'latest', handle)
  call('ZADD', key('recent'), call('HINCRBY', key('meta'), 'order', 1), agent)
  call('ZREMRANGEBYRANK', key('recent'), 0, -request.recent_agents - 1)
end

-- Take a handle's settlement back, so that it can run again.
local function unsettle(agent, handle)
  call('PERSIST', key('handle', handle))
  -- A worker of the first release would leave `again` in place, whatever came of this try.
  set('handle', handle, 'tried', (get('handle', handle, 'again')))
  unset('handle', handle, 'outcome', 'again')
  remove(handle, 'events')
  call('ZREM', key('settled', agent), handle)
end

local function enqueue(op, is_repeat)
  local inbox = key('inbox', op.agent)
  if op.bounded and call('XLEN', inbox) >= request.capacity then return false end
  if is_repeat then unsettle(op.agent, op.handle) end
  offer_to_all(op.agent)
  local slot = call('XADD', inbox, '*', 'handle', op.handle)
  set('handle', op.handle, 'agent', op.agent, 'state', 'queued', 'slot', slot)
  set('handle', op.handle, 'fingerprint', op.fingerprint, 'payload', op.payload)
  if not get('agent', op.agent, 'entry') then offer(op.agent, op.kind) end
  note_recent(op.agent, op.handle)
  announce_here()
  return true
end

function operations.post(op)
  local waiter = op.waiter
  if waiter and not holds(waiter.lease) then return { status = 'stale' } end
  local known, fingerprint, again = get('handle', op.handle, 'state', 'fingerprint', 'again')
  local is_repeat = op.repeats and again and not is_open(known)
  if known and fingerprint ~= op.fingerprint then return { status = 'conflict' } end
  if known and not is_open(known) and not is_repeat then return { status = 'known' } end
  local agents = waiter and cycle(waiter.lease.agent, op.agent) or {}
  if #agents > 0 then return { status = 'deadlock', cycle = agents } end
  if (is_repeat or not known) and not enqueue(op, is_repeat) then return { status = 'full' } end
  call('SADD', key('watchers', op.handle), request.process)
  if waiter then
    call('HSETNX', key('waits', waiter.lease.handle), waiter.id, op.handle)
    call('SADD', key('owned', waiter.lease.handle), op.handle)
  end
  if known then return { status = is_repeat and 'again' or 'known' } end
  return { status = 'new', running = op.control and tell(op.agent, op.control) }
end

function operations.wait(op)
  local lease = op.waiter.lease
  local target, state = get('handle', op.handle, 'agent', 'state')
  if not is_open(state) or not holds(lease) then return {} end
  local agents = cycle(lease.agent, target)
  if #agents == 0 then call('HSETNX', key('waits', lease.handle), op.waiter.id, op.handle) end
  return agents
end

function operations.unwait(op)
  if holds(op.waiter.lease) then unset('waits', op.waiter.lease.handle, op.waiter.id) end
end

function operations.read(op)
  local agent, state, outcome = get('handle', op.handle, 'agent', 'state', 'outcome')
  if not agent then return nil end
  if is_open(state) then call('SADD', key('watchers', op.handle), request.process) end
  local events = call('LRANGE', key('events', op.handle), op.since, -1)
  return { agent = agent, state = state, events = map(events, bytes), outcome = bytes(outcome) }
end

function operations.abort(op)
  local aborted = {}
  for _, handle in ipairs(op.handle and { op.handle } or open_handles(op.agent)) do
    if get('handle', handle, 'agent') == op.agent and abort(handle, op.reason) then
      aborted[#aborted + 1] = handle
    end
  end
  return aborted
end

function operations.tell(op)
  return tell(op.agent, op.control)
end

function operations.pending(op)
  local found = list_items(key('approvals'), op.ids, op.containing)
  return map(found, function(item) return item.data end)
end

function operations.running(op)
  return get('agent', op.agent, 'running') or nil
end

function operations.decide(op)
  local handle = get('askers', nil, op.control.id)
  if not handle then return false end
  drop_approval(handle, op.control.id)
  tell(get('handle', handle, 'agent'), op.control)
  return true
end

function operations.recent()
  return map(call('ZREVRANGE', key('recent'), 0, -1), function(agent)
    local latest, running = get('agent', agent, 'latest', 'running')
    return {
      agent = agent,
      latest = latest,
      state = get('handle', latest, 'state') or 'done', -- It may have expired.
      queued = call('XLEN', key('inbox', agent)),
      running = running or nil,
    }
  end)
end

function operations.readjournal(op)
  local entries = stream_values(key('journal', op.agent), op.since + 1)
  local generation = tonumber((get('agent', op.agent, 'generation'))) or 0
  return { generation = generation, entries = map(entries, bytes) }
end

function operations.delete(op)
  local agent = op.agent
  for _, handle in ipairs(open_handles(agent)) do
    local position = call('LLEN', key('events', handle))
    settle(agent, { handle = handle, state = 'aborted', position = position, outcome = '' })
  end
  notify_owner(agent)
  withdraw(agent)
  for _, handle in ipairs(call('ZRANGE', key('settled', agent), 0, -1)) do
    -- One that has expired may since have been posted to another agent.
    if get('handle', handle, 'agent') == agent then remove(handle, 'handle', 'events') end
  end
  call('ZREM', key('recent'), agent)
  remove(agent, 'agent', 'inbox', 'journal', 'settled')
end

---- The operations that a worker makes on the turns that it runs ----------------------------------

local function start_turn(agent)
  local first = call('XRANGE', key('inbox', agent), '-', '+', 'COUNT', 1)[1]
  remove_entry(key('inbox', agent), first[1])
  set('handle', value_of(first), 'state', 'running')
  return value_of(first)
end

-- A token keeps up with the clock, so it is unique even if the server has lost its last writes.
local function new_token()
  local token = math.max(tonumber((get('meta', nil, 'token'))) + 1, now * 1000)
  set('meta', nil, 'token', token)
  return token
end

local function keep_own(agent)
  local handle, token, generation = get('agent', agent, 'running', 'token', 'generation')
  extend(agent)
  return {
    lease = { agent = agent, handle = handle, token = tonumber(token) },
    payload = bytes(''),
    crashed = false,
    generation = tonumber(generation),
    length = call('XLEN', key('journal', agent)),
    notes = {},
    controls = {},
    is_own = true,
  }
end

local function lease(agent)
  local running, old_owner, generation = get('agent', agent, 'running', 'owner', 'generation')
  if old_owner == request.process then return keep_own(agent) end
  local handle, token = running or start_turn(agent), new_token()
  local payload, again = get('handle', handle, 'payload', 'tried')
  generation = tonumber(generation) or token
  set('agent', agent, 'running', handle, 'generation', generation)
  set('agent', agent, 'token', token, 'owner', request.process, 'writes', 0)
  extend(agent)
  remove(handle, 'waits')
  return {
    lease = { agent = agent, handle = handle, token = token },
    payload = bytes(payload),
    again = bytes(again),
    crashed = old_owner ~= false,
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

function operations.backlog(op)
  for _, queue in ipairs(op.queues) do
    local work = key('work', queue)
    local count = call('XLEN', work)
    if count > 0 and count > call('XPENDING', work, GROUP)[1] then return true end
  end
  return call('EXISTS', key('inbox', op.agent)) == 1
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

local function release(agent, handle, queue)
  remove(handle, 'waits')
  local kind = kind_of(withdraw(agent))
  if has_work(agent) then offer(agent, queue and not is_aborting(handle) and queue or kind) end
  announce_here()
end

function operations.giveup(op)
  local agent, handle = op.lease.agent, op.lease.handle
  local running, owner = get('agent', agent, 'running', 'owner')
  if holds(op.lease) then
    release(agent, handle)
  elseif running == handle and owner ~= request.process then
    call('RPUSH', key('notes', handle), op.note)
  end
end

function operations.write(op)
  if not holds(op.lease) then return false end
  local agent, handle, ending = op.lease.agent, op.lease.handle, op.settlement
  local writes = tonumber((get('agent', agent, 'writes')))
  if op.serial and op.serial ~= writes then return op.serial + 1 == writes end
  if op.position and op.position ~= call('XLEN', key('journal', agent)) then return false end
  local position = call('LLEN', key('events', handle))
  local changed = { handle = handle, state = 'running', position = position, live = op.live }
  write_journal(op)
  write_items(op)
  for _, event in ipairs(op.events) do call('RPUSH', key('events', handle), event) end
  if ending then unset('agent', agent, 'running') end
  if ending or op.release then
    release(agent, handle, not ending and op.queue)
  else
    extend(agent)
    call('HINCRBY', key('agent', agent), 'writes', 1)
  end
  if ending then
    changed.state, changed.outcome = ending.state, ending.outcome
    settle(agent, changed, ending.again)
  elseif op.live then
    notify_watchers(changed)
  end
  return true
end

---- The batch -------------------------------------------------------------------------------------

-- A batch runs exactly once. The reply is its notices for this process, and then each answer.

local format = get('meta', nil, 'format')
if not format then
  if call('EXISTS', key('meta')) == 1 then return redis.error_reply('FOREIGN it has no format') end
  set('meta', nil, 'format', request.format, 'token', 0)
elseif not tonumber(format) or tonumber(format) < request.format then
  return redis.error_reply('FOREIGN its format is unknown')
elseif tonumber(format) > request.format then
  return redis.error_reply('FORMAT ' .. format)
end

local REREAD = ''

local function answer(op)
  return pack((operations[op.op](op)))
end

-- To keep a journal or a list of agents that was read would write it to disk again. A retry reads
-- it afresh, unless the batch went on to touch that journal's agent.
local function remember(reply)
  local kept, touched = { reply[1] }, {}
  for i = #request.ops, 1, -1 do
    local op = request.ops[i]
    local is_reread = op.op == 'recent' or op.op == 'readjournal' and not touched[op.agent]
    kept[i + 1] = is_reread and REREAD or reply[i + 1]
    touched[op.agent or op.lease and op.lease.agent or ''] = true
  end
  set('batch', request.process, 'number', request.number, 'reply', cmsgpack.pack(kept))
  call('PEXPIRE', key('batch', request.process), request.memory)
end

local function recall()
  local reply = cmsgpack.unpack((get('batch', request.process, 'reply')))
  for i, op in ipairs(request.ops) do
    if reply[i + 1] == REREAD then reply[i + 1] = answer(op) end
  end
  return reply
end

local last = tonumber((get('batch', request.process, 'number'))) or -1
if request.number < last then return redis.error_reply('LATE a later batch has already run') end
if request.number == last then return packed_list(recall()) end

local reply = map(request.ops, answer)
table.insert(reply, 1, pack(own_notices))
remember(reply)
return packed_list(reply)
