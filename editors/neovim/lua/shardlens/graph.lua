-- The graph beside the source, and the ways between the two.

local documents = require("shardlens.documents")
local server = require("shardlens.server")

local M = {}

local namespace = vim.api.nvim_create_namespace("shardlens.nodes")
vim.api.nvim_set_hl(0, "ShardlensNode", { link = "Visual", default = true })

local last_uri

--- The graph whose options the next one keeps: the one in sight, else the last one.
local function in_view()
  for _, window in ipairs(vim.api.nvim_tabpage_list_wins(0)) do
    local uri = vim.api.nvim_buf_get_name(vim.api.nvim_win_get_buf(window))
    if uri:match("^shardlens:/+graph/") then
      local line = vim.api.nvim_win_get_cursor(window)[1] - 1
      return { textDocument = { uri = uri }, position = { line = line, character = 0 } }
    end
  end
  return last_uri and { textDocument = { uri = last_uri } }
end

local function mark(bufnr, graph)
  vim.api.nvim_buf_clear_namespace(bufnr, namespace, 0, -1)
  for _, node in ipairs(graph.nodes) do
    vim.api.nvim_buf_set_extmark(bufnr, namespace, node.range.start.line, 0, {
      end_row = node.range.start.line + 1,
      hl_group = "ShardlensNode",
      hl_eol = true,
      strict = false,
      invalidate = true,
    })
  end
  if graph.selection then
    vim.fn.cursor(graph.selection.start.line + 1, 1)
    vim.cmd.normal({ "^zvzz", bang = true })
  end
end

local function show(client, params, modifiers, on_shown)
  server.request(client, "shardlens/graph", next(params) and params or nil, function(graph)
    last_uri = graph.uri
    mark(documents.show(client.id, graph.uri, modifiers), graph)
    if on_shown then
      on_shown(graph)
    end
  end)
end

---@param client vim.lsp.Client
---@param params table `GraphParams` of docs/lsp.md.
---@param modifiers? table
---@param on_shown? fun(graph: table)
function M.open(client, params, modifiers, on_shown)
  show(client, vim.tbl_extend("force", params, { from = in_view() }), modifiers, on_shown)
end

--- Opens the graph with these options and otherwise the defaults.
---@param client vim.lsp.Client
---@param chosen table
---@param modifiers? table
function M.choose(client, chosen, modifiers)
  show(client, chosen, modifiers)
end

local function go_to_source(client, location)
  local bufnr = vim.uri_to_bufnr(location.uri)
  local windows = vim.api.nvim_tabpage_list_wins(0)
  local window = vim.iter(windows):find(function(candidate)
    return vim.api.nvim_win_get_buf(candidate) == bufnr
  end) or vim.iter(windows):find(function(candidate)
    return vim.bo[vim.api.nvim_win_get_buf(candidate)].filetype == "python"
  end)
  if window then
    vim.api.nvim_set_current_win(window)
  end
  vim.lsp.util.show_document(location, client.offset_encoding)
end

--- From the source to the nodes of the expression at the cursor, or from a node to its source.
---@param client vim.lsp.Client
---@param modifiers? table
function M.jump(client, modifiers)
  local place = vim.lsp.util.make_position_params(0, client.offset_encoding)
  if vim.bo.filetype ~= "shardlens" then
    return M.open(client, place, modifiers, function(graph)
      if #graph.nodes == 0 then
        server.notify("this line made no op of the graph")
      end
    end)
  end
  server.request(client, "textDocument/definition", place, function(location)
    if location then
      go_to_source(client, location)
    else
      server.notify("no code of yours is behind this line")
    end
  end)
end

return M
