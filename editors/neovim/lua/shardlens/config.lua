-- The configuration behind `vim.lsp.enable("shardlens")`.

local buffers = require("shardlens.buffers")
local program = require("shardlens.program")
local server = require("shardlens.server")

-- A plugin manager may add this folder to 'runtimepath' after plugins were loaded.
vim.cmd.runtime("plugin/shardlens.lua")

-- The server answers these in graphs only. In Python they are left to the user's other server.
local GRAPH_ONLY = {
  ["textDocument/definition"] = true,
  ["textDocument/documentSymbol"] = true,
  ["textDocument/foldingRange"] = true,
}

local found_program

local function start(dispatchers)
  return vim.lsp.rpc.start({ found_program or "shardlens", "serve" }, dispatchers)
end

local function root_dir(bufnr, on_dir)
  local path = vim.api.nvim_buf_get_name(bufnr)
  if
    not vim.startswith(path, "/")
    or path:find("/site%-packages/")
    or path:find("/dist%-packages/")
  then
    return
  end
  local configured = vim.fs.root(bufnr, "shardlens.toml")
  local root = configured
    or vim.fs.root(bufnr, { "pyproject.toml", ".git" })
    or vim.fs.dirname(path)
  if vim.lsp.config.shardlens.cmd ~= start then
    return on_dir(root)
  end
  found_program = found_program or program.find(root)
  if found_program then
    on_dir(root)
  elseif configured or buffers.starts_a_job(bufnr) then
    vim.notify_once(
      "shardlens: the program was not found; see :checkhealth shardlens",
      vim.log.levels.WARN
    )
  end
end

local function on_status(_, status, context)
  local client = vim.lsp.get_client_by_id(context.client_id)
  if not client then
    return
  end
  local before = server.statuses[client.id] or {}
  server.statuses[client.id] = server.without_nulls(status)
  if status.state == "failed" and before.message ~= status.message and #status.ranks == 0 then
    -- With no trace, no diagnostic may be in sight to say why.
    server.notify(status.message, vim.log.levels.WARN)
  end
  for bufnr in pairs(client.attached_buffers) do
    buffers.follow_status(client, bufnr)
  end
  require("shardlens.collectives").follow(client)
  vim.api.nvim_exec_autocmds(
    "User",
    { pattern = "ShardlensStatus", modeline = false, data = status }
  )
  vim.cmd.redrawstatus({ bang = true })
end

local function keep_to_graphs(client)
  local supports_method = client.supports_method
  function client:supports_method(method, bufnr)
    local is_python = type(bufnr) == "number"
      and vim.api.nvim_buf_is_valid(bufnr)
      and vim.bo[bufnr].filetype == "python"
    return not (is_python and GRAPH_ONLY[method]) and supports_method(self, method, bufnr)
  end
end

local handlers = {
  ["shardlens/status"] = on_status,
  ["textDocument/inlayHint"] = require("shardlens.hints").on_answer,
  ["window/showDocument"] = function(_, params, context)
    require("shardlens.documents").show(context.client_id, params.uri)
    return { success = true }
  end,
  ["workspace/textDocumentContent/refresh"] = function(_, params)
    require("shardlens.documents").refresh(params.uri)
    return vim.NIL
  end,
}
-- From Neovim 0.12 on, lenses refresh themselves.
if not vim.lsp.codelens.enable then
  handlers["workspace/codeLens/refresh"] = function(_, _, context)
    local client = vim.lsp.get_client_by_id(context.client_id)
    for bufnr in pairs(client and client.attached_buffers or {}) do
      if vim.b[bufnr].shardlens_captured then
        vim.lsp.codelens.refresh({ bufnr = bufnr })
      end
    end
    return vim.NIL
  end
end

---@type vim.lsp.Config
return {
  cmd = start,
  filetypes = { "python" },
  root_dir = root_dir,
  capabilities = {
    experimental = { shardlens = true, didFocus = true },
    -- What Python servers use; Neovim does not like two encodings in one buffer.
    general = { positionEncodings = { "utf-16" } },
    workspace = { textDocumentContent = vim.empty_dict(), codeLens = { refreshSupport = true } },
  },
  handlers = handlers,
  commands = {
    ["shardlens.openGraph"] = function(command, context)
      local client = assert(vim.lsp.get_client_by_id(context.client_id))
      require("shardlens.graph").open(client, command.arguments[1])
    end,
  },
  on_init = function(client)
    keep_to_graphs(client)
    buffers.tell_focus_from_now_on()
    vim.schedule_wrap(require("shardlens.documents").adopt)(client)
  end,
  on_attach = function(client, bufnr)
    buffers.follow_status(client, bufnr)
    vim.schedule_wrap(buffers.tell_focus)(client)
  end,
}
