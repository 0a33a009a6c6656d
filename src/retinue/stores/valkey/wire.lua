-- Answers and notices as msgpack. The server's own packer cannot tell bytes from text.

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
