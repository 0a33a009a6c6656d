#!lua flags=no-cluster
-- The operations of a Valkey or Redis store. `ops.py` says what each must do. `valkey.py` joins the
-- files of this folder into one script, in which each file sees the locals of the shared files
-- before it. One call runs one batch. This file has the request, the keys, and the ways to read and
-- write them.
--
-- A script does not roll back. With the first line above, a server that is full or read-only
-- refuses the script before it starts, and does not stop it for memory afterwards.
--
-- These are the keys. Each name follows the prefix and a colon.
--
-- meta             hash    format, token (the last one), order (of items), clock:KIND (last seen),
--                          searched:KIND (when no lease had lapsed)
-- work:KIND        stream  one entry for each agent that has work; see leases.lua
-- agent:AGENT      hash    see agents.lua
-- agents:GROUP:KIND       zset  the kind's agents in that group, by time; see indexes.lua
-- shelf:GROUP:KIND/START  zset  the same for one shelf
-- shelves:KIND     zset    where its shelves start
-- sizes:KIND       hash    the number of agents on each of those
-- kinds            set     the kinds that have an agent
-- inbox:AGENT      stream  its queued handles
-- journal:AGENT    stream  the entry at position N has the id N+1
-- turns:AGENT      hash    its settled turns, link and usage; see turns.lua
-- listed:AGENT     zset    the handles of its listed turns, settled or not, by number
-- unlisted:AGENT   zset    the handles of its other settled turns, by number
-- settled:AGENT    zset    its settled handles, by expiry
-- handle:HANDLE    hash    agent, state, fingerprint, number, unlisted, sent_at, started_at;
--                          payload, tried (its last again) and slot (in inbox) or due, or else
--                          outcome, again, retry, failed and expires_at
-- events:HANDLE    list    expires with the handle
-- queued:KIND      zset    the handles in its agents' inboxes, but for those behind a turn that
--                          waits, by the time of their sending
-- failed:KIND      zset    the handles of its failed turns, by expiry
-- delayed:AGENT    zset    its delayed sends, by when they are due; see handles.lua
-- request:ID       hash    an open request: agent, role, data, asked_at, tool, owner and due
-- requests:ROLE&FILTER=VALUE...  zset  the open requests that pass those filters; see requests.lua
-- timers           zset    delayed sends, deadlines and the ends of parking; see timers.lua
-- budgets          hash    each `StoredBudget`, packed, by name
-- budget_names     zset    the same names, in their order
-- budget_ends      zset    the names of those that expire, by when they do
-- batch:PROCESS    hash    its last batch's number and reply, and its last stamp; expires
--
-- A handle has these only until it settles: notes (list), controls (items), waits (hash of the
-- awaited handle by id), asked (zset of its open requests' ids, by when they are due), and the sets
-- watchers (see parking.lua), owned and closed (ids).

---- Lists and text --------------------------------------------------------------------------------

local function map(list, change)
  local changed = {}
  for i, item in ipairs(list) do changed[i] = change(item) end
  return changed
end

-- The `..` operator would round a number to 14 digits.
local function digits(number)
  return string.format('%016.0f', number)
end

local function starts_with(text, start)
  return text:sub(1, #start) == start
end

-- The `<` operator would follow the server's locale.
local function precedes(a, b)
  for i = 1, math.min(#a, #b) do
    if a:byte(i) ~= b:byte(i) then return a:byte(i) < b:byte(i) end
  end
  return #a < #b
end

local function sorted(names)
  table.sort(names, precedes)
  return names
end

-- No name holds this byte, since it is not UTF-8. It sorts after every other.
local LAST_BYTE = '\255'

---- MessagePack -----------------------------------------------------------------------------------

-- Answers and notices are packed here, because the server's packer cannot tell bytes from text.

local Bytes = {}
local NO_FIELDS = {} -- Any other empty table is packed as a list.

local function bytes(data)
  return data and setmetatable({ data }, Bytes) or nil
end

local function packed_list(packed)
  table.insert(packed, 1, struct.pack('>BI4', 0xdd, #packed))
  return table.concat(packed)
end

-- The parts are joined only at the end, since each join copies them while the server stands still.
local function add_packed(parts, value)
  local head = #parts + 1
  if type(value) ~= 'table' then
    parts[head] = cmsgpack.pack(value)
  elseif getmetatable(value) == Bytes then
    parts[head], parts[head + 1] = struct.pack('>BI4', 0xc6, #value[1]), value[1]
  elseif value[1] ~= nil or next(value) == nil and value ~= NO_FIELDS then
    parts[head] = struct.pack('>BI4', 0xdd, #value)
    for i = 1, #value do add_packed(parts, value[i]) end
  else
    local count = 0
    parts[head] = ''
    for name, field in pairs(value) do
      count, parts[#parts + 1] = count + 1, cmsgpack.pack(name)
      add_packed(parts, field)
    end
    parts[head] = struct.pack('>BI2', 0xde, count)
  end
  return parts
end

local function pack(value)
  return table.concat(add_packed({}, value))
end

---- The request and the keys ----------------------------------------------------------------------

local call = redis.call
local request = cmsgpack.unpack(ARGV[1])

-- The key of each is the name of its class in `ops.py`, in lower case.
local operations = {}

-- These are the operations that this call needs. A step of the migration has no batch, and imports.
local is_used = { import = not request.ops }
for _, op in ipairs(request.ops or {}) do is_used[op.op] = true end

-- What is remembered for a retry holds no text of a conversation. It would be written to disk
-- again, and would outlast a reset, a rewind or a delete. So the answers that hold text are made
-- afresh, each from its operation and the second value that the operation returned.
local afresh = {}

local function key(role, name)
  return request.prefix .. ':' .. role .. (name and ':' .. name or '')
end

local function get(role, name, ...)
  return unpack(call('HMGET', key(role, name), ...))
end

-- Those of the `fields` that are false or nil are left as they are.
local function set(role, name, fields)
  local flat = {}
  for field, value in pairs(fields) do
    if value then flat[#flat + 1], flat[#flat + 2] = field, value end
  end
  if #flat > 0 then call('HSET', key(role, name), unpack(flat)) end
end

local function unset(role, name, ...)
  call('HDEL', key(role, name), ...)
end

local function remove(name, ...)
  call('UNLINK', unpack(map({ ... }, function(role) return key(role, name) end)))
end

local function append(role, name, values)
  for first = 1, #values, 1000 do -- `unpack` fails at about 8,000 values.
    call('RPUSH', key(role, name), unpack(values, first, math.min(first + 999, #values)))
  end
end

local function list_values(role, name, first)
  return map(call('LRANGE', key(role, name), first or 0, -1), bytes)
end

-- A count that the server takes as a LIMIT.
local function limit(count)
  return math.max(0, math.min(count, 2 ^ 31 - 1))
end

-- Items are a hash that keeps its order: each value starts with a number of eight bytes.
local function put_item(items, id, data)
  local order = struct.pack('>d', call('HINCRBY', key('meta'), 'order', 1))
  return call('HSETNX', items, id, order .. data) == 1
end

local function list_items(items)
  local flat, found = call('HGETALL', items), {}
  for i = 1, #flat, 2 do
    local value = flat[i + 1]
    found[#found + 1] = { id = flat[i], order = struct.unpack('>d', value), data = value:sub(9) }
  end
  table.sort(found, function(a, b) return a.order < b.order end)
  return map(found, function(item) return { id = item.id, data = bytes(item.data) } end)
end

-- The entries of all our streams have one field.
local function value_of(entry)
  return entry[2][2]
end

local function stream_values(role, name)
  return map(call('XRANGE', key(role, name), '-', '+'), value_of)
end

local function remove_entry(stream, id)
  call('XDEL', stream, id)
  if call('XLEN', stream) == 0 then call('DEL', stream) end
end

---- The clock and tokens --------------------------------------------------------------------------

local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local now_ms = math.floor(now / 1000) -- The server counts leases and expiry in milliseconds.

local last_batch, last_stamp = get('batch', request.process, 'number', 'stamp')
last_batch, last_stamp = tonumber(last_batch) or -1, tonumber(last_stamp) or 0
local stamps = 0 -- This batch has given out so many.

-- The time, but later than any that this process was given before.
local function stamp()
  stamps, last_stamp = stamps + 1, math.max(last_stamp + 1, now)
  return last_stamp
end

local format, last_token = get('meta', nil, 'format', 'token')

-- A token keeps up with the clock, so it is unique even if the server has lost its last writes.
local function new_token()
  last_token = math.max((tonumber(last_token) or 0) + 1, now)
  set('meta', nil, { token = last_token })
  return last_token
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

local function notify_owner(agent)
  notify(agent.owner, { notice = 'told', agent = agent.name })
end

local function announce_here()
  if not announced.here then notify(request.process, { notice = 'ready' }) end
  announced.here = true
end

local function announce_everywhere()
  if not announced.everywhere then call('PUBLISH', request.channel, request.process) end
  announced.everywhere = true
end
