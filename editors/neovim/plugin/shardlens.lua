if vim.g.loaded_shardlens or vim.fn.has("nvim-0.11") == 0 then
  return
end
vim.g.loaded_shardlens = true

vim.api.nvim_create_user_command("Shardlens", function(command)
  require("shardlens.commands").run(command.fargs, command.smods)
end, {
  nargs = "*",
  desc = "Sharding of this PyTorch script; see :help shardlens",
  complete = function(lead, line, column)
    return require("shardlens.commands").complete(lead, line:sub(1, column))
  end,
})

vim.api.nvim_create_autocmd("BufReadCmd", {
  group = vim.api.nvim_create_augroup("shardlens.documents", {}),
  pattern = "shardlens://*",
  nested = true,
  callback = function(event)
    require("shardlens.documents").read(event.buf)
  end,
})
