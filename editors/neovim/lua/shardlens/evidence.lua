-- The places that a finding rests on, in the location list.

local server = require("shardlens.server")

local M = {}

---@param client vim.lsp.Client
function M.list(client)
  local window = vim.api.nvim_get_current_win()
  local place = vim.lsp.util.make_position_params(window, client.offset_encoding)
  server.request(client, "shardlens/evidence", place, function(evidence)
    if not evidence then
      return server.notify("this file has no finding")
    elseif not vim.api.nvim_win_is_valid(window) then
      return
    end
    local items = vim.tbl_map(function(step)
      local item = vim.lsp.util.locations_to_items({ step.location }, client.offset_encoding)[1]
      return { filename = item.filename, lnum = item.lnum, col = item.col, text = step.message }
    end, evidence.steps)
    local title = ("%s: %s"):format(evidence.rule, evidence.message)
    vim.api.nvim_set_current_win(window)
    vim.fn.setloclist(window, {}, " ", { title = title, items = items })
    vim.cmd("lopen | lfirst")
  end)
end

return M
