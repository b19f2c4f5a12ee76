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

--- The server makes the target of the current buffer its current one.
---@param client vim.lsp.Client
function M.tell_focus(client)
  if vim.bo.filetype == "python" and client.attached_buffers[vim.api.nvim_get_current_buf()] then
    client:notify("shardlens/didFocus", { textDocument = { uri = vim.uri_from_bufnr(0) } })
  end
end

function M.tell_focus_from_now_on()
  vim.api.nvim_create_autocmd("BufEnter", {
    group = vim.api.nvim_create_augroup("shardlens.focus", {}),
    callback = function(event)
      vim.tbl_map(M.tell_focus, vim.lsp.get_clients({ name = "shardlens", bufnr = event.buf }))
    end,
  })
end

return M
