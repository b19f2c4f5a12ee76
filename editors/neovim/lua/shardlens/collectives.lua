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

--- Lists those of a step, largest first, and then those of the set-up.
---@param client vim.lsp.Client
function M.list(client)
  server.request(client, "shardlens/overview", nil, function(overview)
    if not overview or #overview.collectives == 0 then
      return server.notify(
        overview and "the script ran no collectives" or "nothing is captured yet"
      )
    end
    local step, setup = {}, {}
    for _, collective in ipairs(overview.collectives) do
      local locations = { collective.location }
      local item = vim.lsp.util.locations_to_items(locations, client.offset_encoding)[1] or {}
      item.text, item.end_lnum, item.end_col = describe(collective), nil, nil
      table.insert(collective.phase == "setup" and setup or step, item)
    end
    local title = "shardlens: collectives" .. (overview.stale and " (stale)" or "")
    vim.fn.setqflist({}, " ", { title = title, items = vim.list_extend(step, setup) })
    vim.cmd("botright copen")
  end)
end

return M
