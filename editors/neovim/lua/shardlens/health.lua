-- `:checkhealth shardlens`.

local program = require("shardlens.program")
local server = require("shardlens.server")

local M = {}

local function check_program()
  local command = vim.lsp.config.shardlens.cmd
  local path = type(command) == "table" and command[1] or program.find(vim.fn.getcwd())
  if not path or vim.fn.executable(path) == 0 then
    return vim.health.error(
      "The shardlens program was not found" .. (path and ": " .. path or ""),
      {
        "Install it with pip, into the environment that has your torch, and activate that.",
        'Or name it: vim.lsp.config("shardlens", { cmd = { "/path/to/shardlens", "serve" } })',
      }
    )
  end
  local version = vim.system({ path, "--version" }, { text = true }):wait(10000)
  if version.code == 0 then
    vim.health.ok(("%s (%s)"):format(vim.trim(version.stdout), path))
  else
    vim.health.error(("%s does not run: %s"):format(path, vim.trim(version.stderr)))
  end
end

local function check_servers()
  local clients = vim.lsp.get_clients({ name = "shardlens" })
  if #clients == 0 then
    vim.health.info(
      'No server runs. One starts in a Python file after vim.lsp.enable("shardlens").'
    )
  end
  for _, client in ipairs(clients) do
    local status = server.statuses[client.id] or { message = "starting" }
    local text = ("%s: %s"):format(client.root_dir, status.message)
    if status.state == "failed" then
      vim.health.error(text, "`shardlens doctor` in that folder checks the interpreter and torch.")
    elseif status.state == "untrusted" then
      vim.health.warn(text, ":Shardlens capture asks again.")
    elseif status.state == "unconfigured" then
      vim.health.warn(text, "Open the script that you start with torchrun, then :Shardlens add.")
    else
      vim.health.ok(text)
    end
  end
end

function M.check()
  vim.health.start("shardlens")
  if vim.fn.has("nvim-0.11") == 0 then
    return vim.health.error("The plugin needs Neovim 0.11 or later.")
  end
  check_program()
  check_servers()
end

return M
