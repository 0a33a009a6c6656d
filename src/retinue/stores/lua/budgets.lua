-- The operations on budgets.

local HOUR, DAY = 3600 * 10 ^ 6, 24 * 3600 * 10 ^ 6
local UNUSED_DAYS = 366
local SPANS = { 'hour', 'day', 'month', 'ever' }
local MONTHS = { 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }

local function is_leap(year)
  return year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
end

-- A script has no calendar, so this counts the days from 1970.
local function end_of_month(at)
  local today, days, year = math.floor(at / DAY), 0, 1970
  while days + (is_leap(year) and 366 or 365) <= today do
    days, year = days + (is_leap(year) and 366 or 365), year + 1
  end
  for month, length in ipairs(MONTHS) do
    days = days + length + (month == 2 and is_leap(year) and 1 or 0)
    if days > today then return days * DAY end
  end
end

-- When the span that holds `at` ends, if it does. That is by default the last change.
local function end_of(budget, span, at)
  at = at or budget.at
  if span == 'hour' then return at - at % HOUR + HOUR end
  if span == 'day' then return at - at % DAY + DAY end
  if span == 'ever' and budget.is_lasting then return nil end
  return end_of_month(at)
end

local function is_private(name)
  return string.sub(name, 1, 1) == '#'
end

local function load(name)
  local data = call('HGET', key('budgets'), name)
  return data and cmsgpack.unpack(data) or nil
end

local function save(budget)
  local name, expires_at = budget.name, end_of(budget, 'ever')
  if is_private(name) then expires_at = budget.at + UNUSED_DAYS * DAY end
  call('HSET', key('budgets'), name, cmsgpack.pack(budget))
  call('ZADD', key('budget_names'), 0, name)
  if expires_at then
    call('ZADD', key('budget_ends'), digits(expires_at), name)
  else
    call('ZREM', key('budget_ends'), name)
  end
end

local function remove(names)
  call('HDEL', key('budgets'), unpack(names))
  call('ZREM', key('budget_names'), unpack(names))
  call('ZREM', key('budget_ends'), unpack(names))
end

-- Each new name removes some that have expired, so they go as fast as they come.
local function sweep()
  local ends, most = key('budget_ends'), request.forget_at_once
  local names = call('ZRANGEBYSCORE', ends, '-inf', digits(now - HOUR), 'LIMIT', 0, most)
  if #names > 0 then remove(names) end
end

local function bring_up_to_date(budget)
  for _, span in ipairs(SPANS) do
    local ends_at = end_of(budget, span)
    if ends_at and now >= ends_at then budget.counts[span] = nil end
  end
  if now > budget.at or budget.at - now >= HOUR then budget.at = now end
  return budget
end

local function add(budget, amounts, taken_at)
  for _, span in ipairs(SPANS) do
    if end_of(budget, span) == end_of(budget, span, taken_at) then
      local counts = budget.counts[span] or {}
      for name, amount in pairs(amounts) do
        counts[name] = math.max(0, (counts[name] or 0) + amount)
      end
      budget.counts[span] = counts
    end
  end
end

local function as_fields(fields)
  return next(fields) and fields or NO_FIELDS
end

local function as_answer(budget)
  budget.counts = as_fields(budget.counts)
  return budget
end

function operations.spend(op)
  local budgets, before, is_granted, times = {}, {}, true, {}
  for _, share in ipairs(op.shares) do
    local name = share.name
    if not budgets[name] then
      local found = load(name)
      if not found and is_private(name) and share.start then
        found = { name = name, at = now, span = 'ever', is_lasting = true }
        found.counts = { ever = share.start }
        sweep()
        save(found)
      end
      before[name] = found and { span = found.span, is_lasting = found.is_lasting }
      if found or not is_private(name) then
        budgets[name] = bring_up_to_date(found or { name = name, at = now, counts = {} })
      end
    end
    if budgets[name] then
      budgets[name].span = share.span
      budgets[name].is_lasting = budgets[name].is_lasting or share.span == 'ever'
    elseif #op.needs > 0 then
      is_granted = false
    end
  end

  local function left_of(share)
    if not budgets[share.name] then return NO_FIELDS end
    local counts, left = budgets[share.name].counts[share.span] or {}, {}
    for name, most in pairs(share.limits) do left[name] = most - (counts[name] or 0) end
    return as_fields(left)
  end

  for _, left in ipairs(map(op.shares, left_of)) do
    for _, name in ipairs(op.needs) do
      if (left[name] or 1) < 1e-12 then is_granted = false end
    end
  end
  for name, budget in pairs(budgets) do
    local old = before[name]
    if is_granted and next(op.amounts) and (old or not next(op.taken_at)) then
      if not old then sweep() end
      add(budget, op.amounts, op.taken_at[name])
      save(budget)
    elseif old and (old.span ~= budget.span or old.is_lasting ~= budget.is_lasting) then
      save(budget)
    end
    times[name] = budget.at
  end
  return { is_granted = is_granted, left = map(op.shares, left_of), at = as_fields(times) }
end

function operations.readbudget(op)
  local budget = load(op.name)
  return budget and as_answer(op.is_raw and budget or bring_up_to_date(budget))
end

function operations.listbudgets(op)
  local index, after = key('budget_names'), '(' .. op.after
  local names = call('ZRANGEBYLEX', index, after, '+', 'LIMIT', 0, limit(op.count))
  return map(names, function(name) return as_answer(load(name)) end)
end

function operations.dropbudget(op)
  remove({ op.name })
end

function operations.importbudget(op)
  if load(op.stored.name) then return false end
  save(op.stored)
  return true
end
