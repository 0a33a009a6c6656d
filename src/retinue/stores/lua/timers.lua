-- Timers: the one index of all that happens at a set time.
--
-- A member of `timers` is a rank in 16 digits, a letter for its sort, and a name. Its score is when
-- it is due. So those that are due together go by rank, and those of one sort then by name.
-- The rank is a request's `asked_at`, a send's `sent_at`, or else 0.

local CENTURY = 100 * 365 * 24 * 3600 -- This is as in `store.py`.

-- What a timer of each sort does with its name. That must cancel the timer.
local when_due = {}

local function due_in(seconds)
  return now + math.floor(math.max(0, math.min(seconds, CENTURY)) * 1000000 + 0.5)
end

local function timer(sort, name, rank)
  return digits(math.min(rank or 0, 2 ^ 53)) .. sort .. name
end

local function timer_name(member)
  return member:sub(18)
end

local function set_timer(member, due)
  call('ZADD', key('timers'), due, member)
end

local function cancel_timer(member)
  call('ZREM', key('timers'), member)
end

function operations.fire()
  local timers = key('timers')
  local members = call('ZRANGEBYSCORE', timers, '-inf', now, 'LIMIT', 0, request.fire_at_once)
  for _, member in ipairs(members) do
    when_due[member:sub(17, 17)](timer_name(member))
  end
  local due = call('ZRANGE', timers, 0, 0, 'WITHSCORES')[2]
  return due and math.max(due - now, 0) / 1000000
end
