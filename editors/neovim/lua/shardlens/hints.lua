-- Inlay hints. Neovim expects them to change with the text alone; these change with each capture.

local M = {}

local function ask_again(client_id)
  local context = { method = "workspace/inlayHint/refresh", client_id = client_id }
  vim.lsp.handlers[context.method](nil, nil, context)
end

---@param client vim.lsp.Client
function M.are_wanted(client)
  local changed = vim.tbl_get(client.settings, "shardlens", "inlayHints")
  if changed ~= nil then
    return changed
  end
  return vim.tbl_get(client.config, "init_options", "inlayHints") ~= false
end

--- Turns hints on in a buffer that a target runs, if they are wanted.
---@param client vim.lsp.Client
---@param bufnr integer
function M.enable(client, bufnr)
  if not M.are_wanted(client) then
    return
  end
  vim.lsp.inlay_hint.enable(true, { bufnr = bufnr })
  -- A refresh passes over the buffers that are in no window.
  vim.api.nvim_create_autocmd("BufWinEnter", {
    group = vim.api.nvim_create_augroup("shardlens.hints." .. bufnr, {}),
    buffer = bufnr,
    callback = function()
      for _, running in ipairs(vim.lsp.get_clients({ name = "shardlens", bufnr = bufnr })) do
        ask_again(running.id)
      end
    end,
  })
end

--- Switches this server's hints, and leaves those of other servers alone.
---@param client vim.lsp.Client
---@param shown boolean
function M.switch(client, shown)
  client.settings =
    vim.tbl_deep_extend("force", client.settings, { shardlens = { inlayHints = shown } })
  client:notify("workspace/didChangeConfiguration", { settings = client.settings })
  for bufnr in pairs(client.attached_buffers) do
    if vim.b[bufnr].shardlens_captured then
      M.enable(client, bufnr)
    end
  end
end

--- Handles `textDocument/inlayHint`. A line is drawn once for each version of the text, perhaps
--- before the answer has come. Only a refresh has it drawn again.
---@type lsp.Handler
function M.on_answer(err, hints, context)
  if err or not vim.api.nvim_buf_is_loaded(context.bufnr) then
    return
  end
  local variables = vim.b[context.bufnr]
  local digest = vim.fn.sha256(vim.inspect(hints))
  vim.lsp.handlers[context.method](err, hints, context)
  if digest ~= variables.shardlens_hints then
    variables.shardlens_hints = digest
    ask_again(context.client_id)
  end
end

return M
