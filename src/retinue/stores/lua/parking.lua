-- Parked turns, and what wakes them.
--
-- A parked agent has a `kind`, which is the queue that it will join, but no entry there. It is
-- among the watchers of each handle that it awaits, as a slash and the handle of its turn. So a
-- handle that no parked turn awaits costs nothing more.

local PARK = 'p'

-- End the agent's lease, its offer or its parking.
local function stand_down(agent)
  if agent.parked then
    cancel_timer(timer(PARK, agent.running))
    agent.parked, agent.may_have_moved = nil, true
  end
  withdraw(agent)
end

local function wake(agent)
  if not agent.parked then return end
  local queue = agent.kind
  stand_down(agent)
  offer(agent, queue)
  announce_here()
end

local function wake_turn(handle)
  local name, state = get('handle', handle, 'agent', 'state')
  if state == 'running' then wake(agent_named(name)) end
end

when_due[PARK] = wake_turn

local function has_news(handle, park)
  local is_heard = {}
  for _, id in ipairs(park.heard) do is_heard[id] = true end
  for _, id in ipairs(call('HKEYS', key('controls', handle))) do
    if not is_heard[id] then return true end
  end
  for _, awaited in ipairs(park.awaited) do
    local other, events = unpack(awaited)
    if not is_open(get('handle', other, 'state')) then return true end
    if call('LLEN', key('events', other)) > events then return true end
  end
  return false
end

local function park_turn(agent, queue, park)
  withdraw(agent)
  agent.kind, agent.parked, agent.may_have_moved = queue, 1, true
  for _, awaited in ipairs(park.awaited) do
    call('SADD', key('watchers', awaited[1]), '/' .. agent.running)
  end
  if park.seconds then set_timer(timer(PARK, agent.running), due_in(park.seconds)) end
end

local function notify_watchers(changed)
  changed.notice = 'changed'
  changed.live, changed.outcome = bytes(changed.live), bytes(changed.outcome)
  for _, watcher in ipairs(call('SMEMBERS', key('watchers', changed.handle))) do
    if starts_with(watcher, '/') then
      call('SREM', key('watchers', changed.handle), watcher)
      wake_turn(watcher:sub(2))
    else
      notify(watcher, changed)
    end
  end
end
