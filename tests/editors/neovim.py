"""A real headless Neovim with the plugin, driven by keys and read from its screen."""

import contextlib

import pynvim

from editors.tools import SCRIPT, eventually, place_of, showing
from support.program import REPOSITORY

INIT = """
local plugin = ...
vim.opt.runtimepath:append(plugin)
vim.o.columns, vim.o.lines, vim.o.laststatus = 200, 50, 2
vim.o.statusline = "%t [%{v:lua.require'shardlens'.statusline()}]"
vim.diagnostic.config({ virtual_text = true })

-- Prompts would block a Neovim without a user. They are answered as plugins for them do.
_G.notices, _G.offered, _G.wanted = {}, {}, "Trust and run"
vim.notify = function(message) table.insert(_G.notices, message) end
vim.ui.input = function(options, confirm) confirm(_G.typed or options.default) end
vim.ui.select = function(items, options, choose)
  _G.offered = vim.tbl_map(options.format_item or tostring, items)
  for index, text in ipairs(_G.offered) do
    if text:find(_G.wanted, 1, true) then return vim.schedule_wrap(choose)(items[index], index) end
  end
  vim.schedule(choose)
end

vim.lsp.enable("shardlens")
"""

SCREEN = """
vim.cmd.redraw({ bang = true })
local rows = {}
for row = 1, vim.o.lines do
  local cells = {}
  for column = 1, vim.o.columns do cells[column] = vim.fn.screenstring(row, column) end
  rows[row] = table.concat(cells):gsub("%s+$", "")
end
return table.concat(rows, "\\n")
"""

CLOSE_FLOATS = """
for _, window in ipairs(vim.api.nvim_list_wins()) do
  if vim.fn.win_gettype(window) == "popup" then vim.api.nvim_win_close(window, true) end
end
"""

READ_FLOAT = """
local window = vim.b.lsp_floating_preview
if not window or not vim.api.nvim_win_is_valid(window) then return "" end
return table.concat(vim.fn.getbufline(vim.fn.winbufnr(window), 1, "$"), "\\n")
"""


class Neovim:
    def __init__(self, program, project, variables):
        settings = [f"{name}={value}" for name, value in variables.items()]
        command = ["env", *settings, str(program), "--clean", "-n", "--headless", "--embed"]
        self.api = pynvim.attach("child", argv=command)
        self.project = project
        self.api.chdir(str(project))
        self.api.exec_lua(INIT, str(REPOSITORY / "editors" / "neovim"))

    def close(self):
        with contextlib.suppress(EOFError):
            self.api.quit("qa!")
        self.api.close()

    def run(self, command):
        self.api.command(command)

    def lua(self, expression):
        return self.api.exec_lua("return " + expression)

    def keys(self, keys):
        self.api.feedkeys(self.api.replace_termcodes(keys), "mtx")

    def screen(self):
        return self.api.exec_lua(SCREEN)

    def notices(self):
        return "\n".join(self.lua("_G.notices"))

    def status(self):
        return self.lua("require('shardlens').statusline()")

    def filetype(self):
        return self.lua("vim.bo.filetype")

    def line(self):
        return self.api.current.line

    def text(self, buffer=None):
        return "\n".join(buffer or self.api.current.buffer)

    def go_to(self, text, script=SCRIPT):
        self.api.call("cursor", *place_of(text, script))

    def hover(self, text):
        """Presses K, and returns what opens; empty if nothing does."""
        self.api.exec_lua(CLOSE_FLOATS + "_G.notices = {}")
        self.go_to(text)
        self.keys("K")
        eventually(lambda: self.api.exec_lua(READ_FLOAT) or self.notices())
        return self.api.exec_lua(READ_FLOAT)

    def reset(self):
        """Back to the script as it is on disk, alone and captured."""
        self.api.exec_lua(CLOSE_FLOATS + "_G.notices = {}")
        self.run("silent! tabonly | silent only | buffer train.py | silent undo 0")
        showing(self.status, "train, rank 0: up to date")
