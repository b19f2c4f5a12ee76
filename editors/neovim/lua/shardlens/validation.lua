-- Validation, with its progress in the command line.

local server = require("shardlens.server")

local M = {}

--- The id of each client's running request.
local running = {}

---@param client vim.lsp.Client
---@param options table `backend` and `device`.
function M.start(client, options)
  if running[client.id] then
    return server.notify("a validation is running; stop it with :Shardlens cancel")
  end
  local token = "shardlens.validate/" .. vim.uv.hrtime()
  vim.api.nvim_create_autocmd("LspProgress", {
    group = vim.api.nvim_create_augroup("shardlens.validation." .. client.id, {}),
    callback = function(event)
      local report = event.data.params.value
      if event.data.params.token == token and report.kind ~= "end" and running[client.id] then
        local text = ("shardlens: validating, %d%% %s"):format(
          report.percentage or 0,
          report.message or ""
        )
        vim.api.nvim_echo({ { vim.fn.strcharpart(text, 0, vim.v.echospace) } }, false, {})
      end
    end,
  })
  local params = {
    command = "shardlens.validate",
    arguments = next(options) and { options } or nil,
    workDoneToken = token,
  }
  local _, id = client:request("workspace/executeCommand", params, function(err, result)
    running[client.id] = nil
    if err then
      server.notify(err.message, vim.log.levels.ERROR)
    else
      server.notify(
        ("%s: %s"):format(result.target, result.summary),
        vim.log.levels[result.passed and "INFO" or "WARN"]
      )
    end
  end)
  running[client.id] = id
end

---@param client vim.lsp.Client
function M.cancel(client)
  if not running[client.id] then
    return server.notify("no validation is running")
  end
  client:cancel_request(running[client.id])
  running[client.id] = nil
  server.notify("the validation was cancelled")
end

return M
