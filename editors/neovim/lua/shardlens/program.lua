-- Finds the `shardlens` program.

local M = {}

local function executable(path)
  return vim.fn.executable(path) == 1 and vim.fn.exepath(path) or nil
end

--- The active environment's, the one on PATH, or the one that `./dev setup` built in this checkout.
---@return string?
function M.installed()
  for _, variable in ipairs({ "VIRTUAL_ENV", "CONDA_PREFIX" }) do
    local found = vim.env[variable] and executable(vim.env[variable] .. "/bin/shardlens")
    if found then
      return found
    end
  end
  local checkout = vim.fn.fnamemodify(debug.getinfo(1, "S").source:sub(2), ":p:h:h:h:h:h")
  return executable("shardlens") or executable(checkout .. "/.venv/bin/shardlens")
end

--- Else the one in the project's .venv. That came with the project, so the user has to trust it.
---@param root string
---@return string?
function M.find(root)
  local found = M.installed()
  if found then
    return found
  end
  found = executable(root .. "/.venv/bin/shardlens")
  return found and vim.secure.read(found) and found or nil
end

return M
