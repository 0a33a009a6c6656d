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

-- End the agent's lease or its offer. Returns its kind.
local function withdraw(agent)
  local kind, entry = get('agent', agent, 'kind', 'entry')
  if entry then
    call('XACK', key('work', kind), GROUP, entry)
    remove_entry(key('work', kind), entry)
    unset('agent', agent, 'entry', 'token', 'owner')
  end
  return kind
end

local function has_work(agent)
  return get('agent', agent, 'running') or call('EXISTS', key('inbox', agent)) == 1
end

local function extend(agent)
  local kind, entry = get('agent', agent, 'kind', 'entry')
  local idle = math.max(LAPSE - request.lease, 0)
  call('XCLAIM', key('work', kind), GROUP, CONSUMER, 0, entry, 'IDLE', idle, 'JUSTID')
end

-- Iterates over up to `count` agents: those whose lease ran out, and then those that have waited
-- longest. Each must be leased before the next is asked for.
local function claimable(kind, count)
  local work, taken = key('work', kind), 0
  if count < 1 or call('EXISTS', work) == 0 then return function() end end
  -- Not XAUTOCLAIM, which looks at only ten entries for each that it is asked for.
  local lapsed = call('XPENDING', work, GROUP, 'IDLE', LAPSE, '-', '+', count)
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
