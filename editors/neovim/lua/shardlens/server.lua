-- The running servers, and how the rest of the plugin talks to them.

local M = {}

--- The last `shardlens/status` of each client, by its id.
---@type table<integer, table>
M.statuses = {}

---@param message string
---@param level? integer
function M.notify(message, level)
  vim.notify("shardlens: " .. message, level)
end

--- "train, rank 2 (stage 1, pp=1 dp=0)", for a status with a target.
function M.subject_of(status)
  local place = (status.place or "") ~= "" and (" (%s)"):format(status.place) or ""
  return ("%s, rank %d%s"):format(status.target, status.rank, place)
end

---@param bufnr integer
---@return vim.lsp.Client?
function M.of_buffer(bufnr)
  local id = vim.b[bufnr].shardlens_client
  return vim.lsp.get_clients({ name = "shardlens", bufnr = bufnr })[1]
    or (id and vim.lsp.get_client_by_id(id))
end

--- The current buffer's server, else the only one.
---@return vim.lsp.Client?
function M.current()
  local all = vim.lsp.get_clients({ name = "shardlens" })
  return M.of_buffer(0) or (#all == 1 and all[1] or nil)
end

--- Shows an error; calls `on_result` otherwise.
---@param client vim.lsp.Client
---@param on_result? fun(result: any)
---@return integer? id of the request
function M.request(client, method, params, on_result)
  local _, id = client:request(method, params or vim.empty_dict(), function(err, result)
    if err then
      M.notify(err.message, vim.log.levels.ERROR)
    elseif on_result then
      on_result(M.without_nulls(result))
    end
  end)
  return id
end

---@param client vim.lsp.Client
---@param name string Without "shardlens."
---@param argument? table
---@param on_result? fun(result: any)
function M.execute(client, name, argument, on_result)
  local arguments = next(argument or {}) and { argument } or nil
  local params = { command = "shardlens." .. name, arguments = arguments }
  return M.request(client, "workspace/executeCommand", params, on_result)
end

--- JSON's null arrives as `vim.NIL` in some versions of Neovim.
function M.without_nulls(value)
  if type(value) ~= "table" then
    return value ~= vim.NIL and value or nil
  end
  for key, item in pairs(value) do
    if item == vim.NIL then
      value[key] = nil
    else
      M.without_nulls(item)
    end
  end
  return value
end

return M
