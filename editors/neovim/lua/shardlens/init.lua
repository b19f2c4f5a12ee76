local server = require("shardlens.server")

local M = {}

local WORDS = {
  untrusted = "not trusted",
  unconfigured = "no target",
  capturing = "capturing",
  validating = "validating",
  current = "up to date",
  stale = "stale",
  failed = "failed",
}

--- The server's last `shardlens/status` for a buffer's project (docs/lsp.md), if it runs.
---@param bufnr? integer
---@return table?
function M.status(bufnr)
  local client = server.of_buffer(bufnr or 0)
  return client and server.statuses[client.id]
end

--- "train, rank 0: up to date" for the current buffer; empty where there is nothing to say.
--- Use it as `%{v:lua.require'shardlens'.statusline()}`, or as a statusline plugin's component.
---@return string
function M.statusline()
  local status = M.status()
  if not status or status.state == "unconfigured" then
    return ""
  end
  local subject = status.target and server.subject_of(status)
  return ("%s: %s"):format(subject or "shardlens", WORDS[status.state] or status.state)
end

return M
