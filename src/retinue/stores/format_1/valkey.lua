-- The keys of format 1, and the steps of their migration. This follows the files of `lua/` in place
-- of `batch.lua`, and one call takes one step.
--
-- Format 1 has the keys of format 2, but for those of turns, listings, times and requests. Its
-- journal holds all turns, its agents have no `sends`, and the zset `recent` has the latest of
-- them. The items `approvals` and the hash `askers` have the data and handle of each approval.

local MIGRATING = '1.5' -- It is too new for format 1, and too old for a batch of format 2.

local steps = {}

function steps.state()
  local order = get('meta', nil, 'order')
  return { format = format or nil, token = tonumber(last_token), order = tonumber(order) or 0 }
end

-- A name with a colon belongs to a store whose prefix starts like these keys.
function steps.scan(op)
  local start, names = key(op.role, ''), {}
  local pattern = start:gsub('[*?%[%]\\]', '\\%0') .. '*'
  local found = call('SCAN', op.cursor, 'MATCH', pattern, 'COUNT', 1000, 'TYPE', op.type)
  for _, name in ipairs(found[2]) do
    if not name:find(':', #start + 1, true) then names[#names + 1] = name:sub(#start + 1) end
  end
  return { found[1], names }
end

-- Returns the end of the last live lease in these queues, and the last token.
function steps.leases(op)
  local left = 0
  for _, queue in ipairs(op.queues) do
    local work = key('work', queue)
    local count = call('XLEN', work)
    for _, pending in ipairs(count > 0 and call('XPENDING', work, GROUP, '-', '+', count) or {}) do
      left = math.max(left, LAPSE - pending[3])
    end
  end
  return { left > 0 and (now_ms + left) / 1000 or 0, tonumber(last_token) or 0 }
end

-- A lease in a queue that the search has missed would have taken a new token.
function steps.lock(op)
  if format ~= '1' then return true end
  local leases = steps.leases(op)
  if leases[1] > 0 or leases[2] ~= op.token then return false end
  local order = tonumber((get('meta', nil, 'order'))) or 0
  set('meta', nil, { format = MIGRATING, first_order = now - order })
  return true
end

-- Returns the id of the last entry that was read, and the agents.
function steps.waiting(op)
  local entries = call('XRANGE', key('work', op.queue), '(' .. op.after, '+', 'COUNT', op.count)
  return { #entries > 0 and entries[#entries][1] or '', map(entries, value_of) }
end

local function time_of(entry)
  return entry and math.min(now, tonumber(entry:match('^%d+')) * 1000) or nil
end

local size = 0

local function counted(data)
  size = size + #(data or '')
  return bytes(data)
end

-- Approvals had only an order, so they are given the times just before the migration.
local function old_approvals(handle)
  local order, first = get('meta', nil, 'order', 'first_order')
  local approvals = {}
  for _, id in ipairs(call('SMEMBERS', key('asked', handle))) do
    local value = get('approvals', nil, id)
    if value then
      local at = (tonumber(first) or now - tonumber(order)) + struct.unpack('>d', value)
      local data = bytes(value:sub(9))
      approvals[#approvals + 1] = { id = id, role = 'approval', data = data, asked_at = at }
    end
  end
  table.sort(approvals, function(a, b) return a.asked_at < b.asked_at end)
  return approvals
end

local function old_handle(handle)
  local state, fingerprint, slot, outcome, payload, tried, again =
    get('handle', handle, 'state', 'fingerprint', 'slot', 'outcome', 'payload', 'tried', 'again')
  local old = {
    handle = handle,
    number = 0,
    state = state,
    fingerprint = fingerprint,
    sent_at = time_of(slot) or now,
    events = map(call('LRANGE', key('events', handle), 0, -1), counted),
  }
  if not is_open(state) then
    old.expires_at = math.max(call('PEXPIRETIME', key('handle', handle)), now_ms) * 1000
    old.outcome, old.again = counted(outcome), bytes(again)
    return old
  end
  old.payload, old.tried = counted(payload), bytes(tried)
  old.notes = map(call('LRANGE', key('notes', handle), 0, -1), counted)
  old.controls = list_items(key('controls', handle))
  old.requests = old_approvals(handle)
  old.owned = sorted(call('SMEMBERS', key('owned', handle)))
  return old
end

local function is_old(name)
  return call('EXISTS', key('agent', name)) == 1 and not get('agent', name, 'sends')
end

local function old_agent(name)
  if not is_old(name) then return nil end
  local queue, entry, running, owner = get('agent', name, 'kind', 'entry', 'running', 'owner')
  local ids, handles, seen = call('ZRANGE', key('settled', name), 0, -1), {}, {}
  local last_settled = #ids
  if running then ids[#ids + 1] = running end
  for _, id in ipairs(stream_values('inbox', name)) do ids[#ids + 1] = id end
  for i, id in ipairs(ids) do
    -- One that has expired may since have been posted again, to this agent or to another.
    local agent, state = get('handle', id, 'agent', 'state')
    if agent == name and is_open(state) == (i > last_settled) and not seen[id] then
      handles[#handles + 1], seen[id] = old_handle(id), true
    end
  end
  return {
    agent = name,
    now = now,
    journal = map(stream_values('journal', name), counted),
    handles = handles,
    queue = entry and queue or nil,
    since = time_of(entry),
    has_crashed = owner ~= false,
  }
end

function steps.read(op)
  local packed = {}
  for i, name in ipairs(op.names) do
    packed[i] = pack(old_agent(name))
    if size >= op.size then break end
  end
  return packed_list(packed), true
end

local function remove_old(stored)
  local name = stored.agent
  local queue, entry = get('agent', name, 'kind', 'entry')
  withdraw({ kind = queue, entry = entry or nil })
  for _, each in ipairs(stored.handles) do
    for _, approval in ipairs(each.requests) do
      unset('approvals', nil, approval.id)
      unset('askers', nil, approval.id)
    end
    remove(each.handle, 'handle', 'events', 'notes', 'controls', 'waits', 'watchers', 'owned')
    remove(each.handle, 'asked')
  end
  remove(name, 'agent', 'inbox', 'journal', 'settled')
end

-- Another process may have moved some of them, or have finished the whole job.
function steps.write(op)
  for _, stored in ipairs(format == MIGRATING and op.agents or {}) do
    if is_old(stored.agent) then
      remove_old(stored)
      operations.import({ stored = stored })
      save_agents()
    end
  end
  return format == MIGRATING
end

-- The replies that were remembered for the old processes hold text.
function steps.forget(op)
  for _, process in ipairs(format == MIGRATING and op.processes or {}) do
    remove(process, 'batch')
  end
end

function steps.finish()
  if format ~= MIGRATING then return end
  remove(nil, 'recent', 'approvals', 'askers')
  unset('meta', nil, 'first_order')
  set('meta', nil, { format = request.format })
end

local answer, is_packed = steps[request.step](request)
return is_packed and answer or pack(answer)
