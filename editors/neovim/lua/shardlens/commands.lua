-- `:Shardlens`.

local graph = require("shardlens.graph")
local hints = require("shardlens.hints")
local server = require("shardlens.server")
local validation = require("shardlens.validation")

local M = {}

-- Each word sets the option that it is listed under.
local GRAPH_WORDS = {
  level = { "dtensor", "local" },
  part = { "joint", "forward", "backward" },
  pass = { "bucket", "prefetch" },
  source = { "recorded", "exported", "auto" },
}
local VALIDATE_WORDS = { backend = { "lockstep", "gloo", "nccl" }, device = { "cpu", "cuda" } }

local function all_words(choices)
  local words = vim.iter(vim.tbl_values(choices)):flatten():totable()
  table.sort(words)
  return words
end

local function options_of(words, choices)
  local options = {}
  for _, word in ipairs(words) do
    local key = vim.iter(choices):find(function(_, values)
      return vim.list_contains(values, word)
    end)
    if not key then
      error(("'%s' is none of: %s"):format(word, table.concat(all_words(choices), ", ")), 0)
    end
    options[key] = word
  end
  return options
end

local function number_of(word, meaning)
  if not word:match("^%d+$") then
    error(("the %s must be a number, not '%s'"):format(meaning, word), 0)
  end
  return tonumber(word)
end

local function status_of(client)
  return server.statuses[client.id] or { targets = {}, ranks = {}, message = "starting" }
end

local function target_names(client)
  return vim.tbl_map(function(target)
    return target.name
  end, status_of(client).targets)
end

---@class shardlens.Command
---@field run fun(client: vim.lsp.Client, words: string[], modifiers: table)
---@field complete? fun(client: vim.lsp.Client): string[]

---@type table<string, shardlens.Command>
local commands = {}

--- Runs a command, and shows the mistake in its words if there is one.
local function attempt(name, client, words, modifiers)
  local ok, problem = pcall(commands[name].run, client, words, modifiers)
  if not ok then
    server.notify(problem, vim.log.levels.ERROR)
  end
end

--- Asks for the words that a command was not given, and runs it again.
local function ask(name, client, prompt, default)
  vim.ui.input({ prompt = prompt, default = default }, function(answer)
    -- As on the command line, a backslash keeps a space in its word.
    local words = vim.api.nvim_parse_cmd("Shardlens " .. (answer or ""), {}).args
    if #words > 0 then
      attempt(name, client, words, {})
    end
  end)
end

commands.add = {
  run = function(client, words)
    if vim.bo.filetype ~= "python" then
      error("open the script that you start with torchrun, and try again", 0)
    elseif #words == 0 then
      return ask("add", client, "World size, then any arguments for the script: ", "8")
    end
    server.execute(client, "addTarget", {
      uri = vim.uri_from_bufnr(0),
      worldSize = number_of(words[1], "world size"),
      args = vim.list_slice(words, 2),
    })
  end,
}

commands.edit = {
  run = function(client, words)
    local status = status_of(client)
    local target = vim.iter(status.targets):find(function(each)
      return each.name == status.target
    end)
    if not target then
      error("there is no target yet; make one with :Shardlens add", 0)
    elseif #words == 0 then
      local escaped = vim.tbl_map(function(word)
        return vim.fn.escape(word, " \\")
      end, target.args)
      local now = table.concat({ target.worldSize, unpack(escaped) }, " ")
      return ask("edit", client, "World size and arguments of " .. target.name .. ": ", now)
    end
    server.execute(client, "editTarget", {
      worldSize = number_of(words[1], "world size"),
      args = vim.list_slice(words, 2),
    })
  end,
}

for word, name in pairs({
  capture = "capture",
  changes = "compareWithCommit",
  estimate = "openEstimate",
  hang = "openHang",
  output = "openOutput",
}) do
  commands[word] = {
    run = function(client)
      server.execute(client, name)
    end,
  }
end

--- A command on the target that its words name, or that the user then picks.
local function on_target(name, prompt)
  return {
    complete = target_names,
    run = function(client, words)
      local function run(target)
        return target and server.execute(client, name, { target = target })
      end
      if #words > 0 then
        run(table.concat(words, " "))
      elseif #target_names(client) == 0 then
        error("there is no target yet; make one with :Shardlens add", 0)
      else
        vim.ui.select(target_names(client), { prompt = prompt }, run)
      end
    end,
  }
end

commands.target = on_target("selectTarget", "Target to show")
commands.delete = on_target("removeTarget", "Target to remove from the configuration")

commands.rank = {
  complete = function(client)
    local status = status_of(client)
    local words = vim.tbl_map(tostring, status.ranks)
    for _, axis in ipairs(status.axes or {}) do
      table.insert(words, axis.name .. "=")
    end
    return vim.startswith(status.place or "", "stage") and { "stage=", unpack(words) } or words
  end,
  run = function(client, words)
    if #words == 0 then
      return ask("rank", client, "Rank to show, or its place, as in stage=1 tp=2: ")
    elseif #words == 1 and not words[1]:find("=") then
      return server.execute(client, "selectRank", { rank = number_of(words[1], "rank") })
    end
    local coordinate = {}
    for _, word in ipairs(words) do
      local axis, position = word:match("^(.+)=(.*)$")
      if not axis then
        error(("'%s' is no place, such as stage=1 or tp=2"):format(word), 0)
      end
      coordinate[axis] = number_of(position, "position on " .. axis)
    end
    server.execute(client, "selectRank", { coordinate = coordinate })
  end,
}

commands.graph = {
  complete = function()
    return all_words(GRAPH_WORDS)
  end,
  run = function(client, words, modifiers)
    graph.choose(client, options_of(words, GRAPH_WORDS), modifiers)
  end,
}

commands.jump = {
  run = function(client, _, modifiers)
    graph.jump(client, modifiers)
  end,
}

commands.collectives = { run = require("shardlens.collectives").list }

commands.evidence = { run = require("shardlens.evidence").list }

commands.compare = {
  run = function(client, words)
    if #words == 0 then
      return ask("compare", client, "What to vary, as in --vary tp=1,2 -- --tp {tp}: ")
    end
    server.request(client, "shardlens/compareCommandLine", nil, function(line)
      vim.cmd("botright new")
      local command = vim.list_extend({ line.program, unpack(line.args) }, words)
      vim.fn.jobstart(command, { cwd = line.cwd, term = true })
    end)
  end,
}

commands.validate = {
  complete = function()
    return all_words(VALIDATE_WORDS)
  end,
  run = function(client, words)
    validation.start(client, options_of(words, VALIDATE_WORDS))
  end,
}

commands.cancel = { run = validation.cancel }

commands.hints = {
  complete = function()
    return { "off", "on" }
  end,
  run = function(client, words)
    local state = options_of(words, { state = { "on", "off" } }).state
    hints.switch(client, state == "on" or not (state or hints.are_wanted(client)))
  end,
}

commands.status = {
  run = function(client)
    local status = status_of(client)
    server.notify((status.target and server.subject_of(status) .. ": " or "") .. status.message)
  end,
}

--- Also starts a server that has died, so it needs no client.
local function restart()
  for _, client in ipairs(vim.lsp.get_clients({ name = "shardlens" })) do
    client:stop()
    if
      not vim.wait(2000, function()
        return not vim.lsp.get_client_by_id(client.id)
      end)
    then
      client:stop(true)
    end
  end
  local config = vim.lsp.config.shardlens
  for _, bufnr in ipairs(vim.api.nvim_list_bufs()) do
    if vim.api.nvim_buf_is_loaded(bufnr) and vim.bo[bufnr].filetype == "python" then
      local function start(root)
        vim.lsp.start(vim.tbl_extend("force", config, { root_dir = root }), { bufnr = bufnr })
      end
      if type(config.root_dir) == "function" then
        config.root_dir(bufnr, start)
      else
        start(config.root_dir)
      end
    end
  end
end

local function command_names()
  local names = vim.list_extend(vim.tbl_keys(commands), { "restart" })
  table.sort(names)
  return names
end

---@param words string[]
---@param modifiers table
function M.run(words, modifiers)
  local name = table.remove(words, 1) or "status"
  local client = server.current()
  if name == "restart" then
    restart()
  elseif not commands[name] then
    local known = table.concat(command_names(), ", ")
    server.notify(("'%s' is none of: %s"):format(name, known), vim.log.levels.ERROR)
  elseif not client then
    server.notify(
      "no server runs for this buffer; see :checkhealth shardlens",
      vim.log.levels.ERROR
    )
  else
    attempt(name, client, words, modifiers)
  end
end

---@param lead string The word being typed.
---@param line string The command line up to the cursor.
---@return string[]
function M.complete(lead, line)
  local name = line:match("Sh%a*%s+(%S+)%s")
  local command, client = commands[name], server.current()
  local words = name and {} or command_names()
  if command and command.complete and client then
    words = command.complete(client)
  end
  return vim.tbl_filter(function(word)
    return vim.startswith(word, lead)
  end, words)
end

return M
