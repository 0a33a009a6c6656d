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
