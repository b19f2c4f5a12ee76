-- What the plugin does to Python buffers. Those that no target runs are left as they are.

local hints = require("shardlens.hints")
local server = require("shardlens.server")

local M = {}

---@param bufnr integer
---@return boolean
function M.starts_a_job(bufnr)
  local text = table.concat(vim.api.nvim_buf_get_lines(bufnr, 0, -1, false), "\n")
  local function has(word)
    return text:find(word, 1, true) ~= nil
  end
  return has("init_process_group(")
    or has("init_device_mesh(")
    or (has("__main__") and (has("torch.distributed") or has("torchrun")))
end

local function is_among(uris, bufnr)
  local path = vim.api.nvim_buf_get_name(bufnr)
  return vim.iter(uris):any(function(uri)
    return vim.uri_to_fname(uri) == path
  end)
end

local function show_results(client, bufnr)
  hints.enable(client, bufnr)
  if vim.lsp.codelens.enable then
    vim.lsp.codelens.enable(true, { bufnr = bufnr })
  else
    vim.lsp.codelens.refresh({ bufnr = bufnr })
  end
end

--- Turns on hints and lenses when a target first runs the buffer's file, or offers to capture it.
--- Each happens once, so that what the user turns off stays off.
---@param client vim.lsp.Client
---@param bufnr integer
function M.follow_status(client, bufnr)
  local status = server.statuses[client.id]
  if not status or not vim.api.nvim_buf_is_loaded(bufnr) or vim.b[bufnr].shardlens_captured then
    return
  end
  if is_among(status.files, bufnr) then
    vim.b[bufnr].shardlens_captured = true
    show_results(client, bufnr)
  elseif not vim.b[bufnr].shardlens_offered and status.state ~= "capturing" then
    vim.b[bufnr].shardlens_offered = true
    local scripts = vim.iter(status.targets):map(function(target)
      return target.script
    end)
    local may_offer = status.state == "unconfigured" or status.state == "current"
    if may_offer and not is_among(scripts:totable(), bufnr) and M.starts_a_job(bufnr) then
      server.notify("capture this script with :Shardlens add")
    end
  end
end

return M
