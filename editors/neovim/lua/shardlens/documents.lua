-- Buffers for the documents that the server writes: graphs, other views and the script's output.

local server = require("shardlens.server")

local M = {}

local READ_TIMEOUT_MS = 10000

local function is_view(uri)
  return vim.endswith(uri, ".shardlens")
end

local function set_text(bufnr, text)
  local lines = vim.split(text:gsub("\n$", ""), "\n")
  local views = {}
  for _, window in ipairs(vim.fn.win_findbuf(bufnr)) do
    views[window] = vim.api.nvim_win_call(window, vim.fn.winsaveview)
  end
  vim.bo[bufnr].modifiable = true
  vim.api.nvim_buf_set_lines(bufnr, 0, -1, false, lines)
  vim.bo[bufnr].modifiable = false
  for window, view in pairs(views) do
    vim.api.nvim_win_call(window, function()
      vim.fn.winrestview(view)
    end)
  end
end

--- Fills a `shardlens://` buffer.
---@param bufnr integer
function M.read(bufnr)
  local uri = vim.api.nvim_buf_get_name(bufnr)
  local client = server.of_buffer(bufnr) or server.current()
  local params = { uri = uri }
  local reply = client
    and client:request_sync("workspace/textDocumentContent", params, READ_TIMEOUT_MS, bufnr)
  local result = reply and reply.result
  vim.b[bufnr].shardlens_root = client and client.root_dir
  vim.bo[bufnr].buftype = "nofile"
  vim.bo[bufnr].swapfile = false
  vim.bo[bufnr].undolevels = -1
  set_text(bufnr, result and result.text or "# Open this again with :Shardlens.")
  if client and result and is_view(uri) then
    vim.bo[bufnr].filetype = "shardlens"
    vim.lsp.buf_attach_client(bufnr, client.id)
  end
end

--- Has a new server take over the buffers of the one that it replaces.
---@param client vim.lsp.Client
function M.adopt(client)
  for _, bufnr in ipairs(vim.api.nvim_list_bufs()) do
    local variables = vim.b[bufnr]
    if
      vim.api.nvim_buf_is_loaded(bufnr)
      and vim.startswith(vim.api.nvim_buf_get_name(bufnr), "shardlens://")
      and (variables.shardlens_root or client.root_dir) == client.root_dir
      and variables.shardlens_client ~= client.id
    then
      variables.shardlens_client = client.id
      M.read(bufnr)
    end
  end
end

local function loaded_buffer(uri)
  return vim.iter(vim.api.nvim_list_bufs()):find(function(bufnr)
    return vim.api.nvim_buf_is_loaded(bufnr) and vim.api.nvim_buf_get_name(bufnr) == uri
  end)
end

---@param uri string
function M.refresh(uri)
  local bufnr = loaded_buffer(uri)
  local client = bufnr and server.of_buffer(bufnr)
  if client then
    server.request(client, "workspace/textDocumentContent", { uri = uri }, function(result)
      if vim.api.nvim_buf_is_loaded(bufnr) then
        set_text(bufnr, result.text)
      end
    end)
  end
end

--- Goes to the document, in the window that shows one of its kind, else in a new one.
---@param client_id integer
---@param uri string
---@param modifiers? table Of the command, such as `:tab`.
---@return integer bufnr
function M.show(client_id, uri, modifiers)
  local bufnr = vim.uri_to_bufnr(uri)
  local is_fresh = vim.api.nvim_buf_is_loaded(bufnr) and vim.b[bufnr].shardlens_client == client_id
  vim.b[bufnr].shardlens_client = client_id
  local window = vim.iter(vim.api.nvim_tabpage_list_wins(0)):find(function(candidate)
    local name = vim.api.nvim_buf_get_name(vim.api.nvim_win_get_buf(candidate))
    return vim.startswith(name, "shardlens://") and is_view(name) == is_view(uri)
  end)
  modifiers = modifiers or {}
  if modifiers.horizontal or modifiers.vertical or (modifiers.tab or -1) >= 0 then
    vim.cmd.split({ mods = modifiers })
  elseif window then
    vim.api.nvim_set_current_win(window)
  else
    vim.cmd.split({ mods = { split = "belowright", vertical = is_view(uri) } })
  end
  local was_loaded = vim.api.nvim_buf_is_loaded(bufnr)
  vim.api.nvim_win_set_buf(0, bufnr)
  if was_loaded and not is_fresh then
    M.read(bufnr)
  end
  return bufnr
end

return M
