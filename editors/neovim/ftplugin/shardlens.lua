local window = vim.wo[0][0]
window.wrap = false
window.foldmethod = "expr"
window.foldexpr = "v:lua.vim.lsp.foldexpr()"
window.foldtext = ""
window.foldlevel = 99

vim.keymap.set("n", "<CR>", "<Cmd>Shardlens jump<CR>", { buffer = true, desc = "Go to the source" })

vim.b.undo_ftplugin = "setlocal wrap< foldmethod< foldexpr< foldtext< foldlevel<"
  .. " | silent! nunmap <buffer> <CR>"
