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

-- Up to `count` agents: those whose lease ran out, and then those that have waited longest.
local function claimable(kind, count)
  local work = key('work', kind)
  if count < 1 or call('EXISTS', work) == 0 then return {} end
  -- Not XAUTOCLAIM, which looks at only ten entries for each that it is asked for.
  local lapsed = call('XPENDING', work, GROUP, 'IDLE', LAPSE, '-', '+', count)
  local agents = map(lapsed, function(pending)
    return value_of(call('XRANGE', work, pending[1], pending[1])[1])
  end)
  local fresh = #agents < count
    and call('XREADGROUP', 'GROUP', GROUP, CONSUMER, 'COUNT', count - #agents, 'STREAMS', work, '>')
  for _, entry in ipairs(fresh and fresh[1][2] or {}) do agents[#agents + 1] = value_of(entry) end
  return agents
end

local function holds(lease)
  return tonumber((get('agent', lease.agent, 'token'))) == lease.token
end
