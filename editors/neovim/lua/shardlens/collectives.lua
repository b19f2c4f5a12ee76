-- The collectives in the quickfix list.

local server = require("shardlens.server")

local M = {}

local function spell_bytes(bytes)
  local units = { "B", "KiB", "MiB", "GiB", "TiB", "PiB" }
  local unit = 1
  while bytes >= 1023.95 and unit < #units do
    bytes, unit = bytes / 1024, unit + 1
  end
  return ("%g %s"):format(math.floor(bytes * 10 + 0.5) / 10, units[unit])
end

local function describe(collective)
  local text = ("%s %s on %s, %s"):format(
    spell_bytes(collective.count * collective.bytes),
    collective.kind,
    collective.axis,
    collective.phase
  )
  if collective.count > 1 then
    text = ("%s, %d × %s"):format(text, collective.count, spell_bytes(collective.bytes))
  end
  if collective.implicit then
    text = text .. ", implicit"
  end
  return collective.module ~= "" and ("%s (%s)"):format(text, collective.module) or text
end

local function list_of(client, overview)
  local step, setup = {}, {}
  for _, collective in ipairs(overview.collectives) do
    local locations = { collective.location }
    local item = vim.lsp.util.locations_to_items(locations, client.offset_encoding)[1] or {}
    item.text, item.end_lnum, item.end_col = describe(collective), nil, nil
    item.user_data = nil
    table.insert(collective.phase == "setup" and setup or step, item)
  end
  local subject = ("%s, rank %d"):format(overview.target, overview.rank)
  return {
    title = "shardlens: collectives of " .. subject .. (overview.stale and " (stale)" or ""),
    items = vim.list_extend(step, setup),
  }
end

--- The quickfix list that was made last: its id, its server's root, and what it holds.
local shown

--- Lists those of a step, largest first, and then those of the set-up.
---@param client vim.lsp.Client
function M.list(client)
  server.request(client, "shardlens/overview", nil, function(overview)
    if not overview or #overview.collectives == 0 then
      return server.notify(overview and "this rank ran no collectives" or "nothing is captured yet")
    end
    local list = list_of(client, overview)
    vim.fn.setqflist({}, " ", list)
    shown = { id = vim.fn.getqflist({ id = 0 }).id, root = client.root_dir, list = list }
    vim.cmd("botright copen")
  end)
end

--- Keeps the list on the current target and rank, for as long as it is the current list.
---@param client vim.lsp.Client
function M.follow(client)
  if not shown or shown.root ~= client.root_dir or vim.fn.getqflist({ id = 0 }).id ~= shown.id then
    return
  end
  server.request(client, "shardlens/overview", nil, function(overview)
    local list = overview and list_of(client, overview)
      or { title = "shardlens: collectives (waiting for the capture)", items = {} }
    if not vim.deep_equal(list, shown.list) then
      shown.list = list
      vim.fn.setqflist({}, "r", vim.tbl_extend("force", list, { id = shown.id }))
    end
  end)
end

return M
