"""Real VS Code (code-server) in Chromium, driven by keys and read from its page."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import zipfile

from playwright.sync_api import TimeoutError as NotInTime
from playwright.sync_api import expect, sync_playwright

from editors.tools import PATIENCE, SCRIPT, eventually, own_cache, place_of, tool
from support.program import PROGRAM, REPOSITORY

SETTINGS = {
    "chat.disableAIFeatures": True,
    "editor.cursorBlinking": "solid",
    "editor.minimap.enabled": False,
    "extensions.autoCheckUpdates": False,
    "extensions.ignoreRecommendations": True,
    "files.autoSave": "off",
    "git.enabled": False,
    "security.workspace.trust.startupPrompt": "never",
    "telemetry.telemetryLevel": "off",
    "workbench.editor.useModal": "off",
    "workbench.reduceMotion": "on",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
}
RESTORED = "code/didCreateWorkbenchContributions/3"
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]

# Microsoft's extension cannot be installed here. This one has its name and its interpreter API.
PYTHON_EXTENSION = """
const vscode = require("vscode");
exports.activate = () => {
  vscode.languages.registerHoverProvider("python", {
    provideHover: () => new vscode.Hover("from the Python server"),
  });
  return {environments: {
    getActiveEnvironmentPath: () => ({path: "chosen"}),
    resolveEnvironment: async () => ({executable: {uri: vscode.Uri.file(INTERPRETER)}}),
    onDidChangeActiveEnvironmentPath: new vscode.EventEmitter().event,
  }};
};
"""


def package_python_extension(path):
    manifest = {"publisher": "ms-python", "name": "python", "version": "1.0.0", "main": "main.js"}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "extension/package.json",
            json.dumps({**manifest, "engines": {"vscode": "^1.90.0"}, "activationEvents": []}),
        )
        code = PYTHON_EXTENSION.replace("INTERPRETER", json.dumps(sys.executable))
        archive.writestr("extension/main.js", code)


@contextlib.contextmanager
def code_server(folder):
    """Installs the packaged extension, and yields the address. No Python environment is active."""
    program = tool("code-server")
    variables = {**os.environ, "PATH": f"{program.parent}:{os.defpath}", "EXTENSIONS_GALLERY": "{}"}
    variables |= own_cache(folder)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "VSCODE_IPC_HOOK_CLI"):
        variables.pop(name, None)
    tasks = REPOSITORY / "editors" / "tasks"
    subprocess.run([tasks, "package", PROGRAM, folder], env=variables, check=True)
    package_python_extension(folder / "python.vsix")
    command = [
        program,
        "--user-data-dir",
        folder / "data",
        "--extensions-dir",
        folder / "installed",
    ]
    installs = [f"--install-extension={path}" for path in folder.glob("*.vsix")]
    subprocess.run([*command, *installs], env=variables, check=True)
    (folder / "data" / "User").mkdir(exist_ok=True)
    (folder / "data" / "User" / "settings.json").write_text(json.dumps(SETTINGS))

    command += ["--bind-addr", "127.0.0.1:0", "--auth", "none", "--disable-proxy"]
    command += ["--disable-telemetry", "--disable-update-check"]
    log = folder / "code-server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, env=variables, stdout=output, stderr=output, start_new_session=True
        ) as process,
    ):
        try:
            yield eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", log.read_text()))[0]
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def open_vscode(folder, project):
    chromium = tool("chromium", environment=None)
    with code_server(folder) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1500, "height": 900})
        page.set_default_timeout(PATIENCE * 1000)
        expect.set_options(timeout=PATIENCE * 1000)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        page.goto(f"{address}/?folder={project}")
        # VS Code sets itself up in idle time. A folder that is trusted before that has ended may
        # never get the extensions that Restricted Mode had disabled, such as Python's.
        page.wait_for_function("name => performance.getEntriesByName(name).length", arg=RESTORED)
        yield VsCode(page, project)
        browser.close()


class VsCode:
    def __init__(self, page, project):
        self.page = page
        self.project = project
        self.status = page.locator('[id="shardlens.shardlens.status"]')
        self.place = page.locator('[id="shardlens.shardlens.place"]')
        self.beside = page.locator(".editor-group-container .editor-instance").nth(1)
        self.picker = page.locator(".quick-input-widget")
        self.active_tab = page.locator(".editor-group-container.active .tab.active")
        self.source = page.locator(".editor-group-container .editor-instance").first
        self.lines = self.source.locator(".view-lines").first
        self.active = page.locator(".editor-group-container.active .editor-instance")
        self.notifications = page.locator(".notifications-toasts")

    def type_in_picker(self, text):
        self.picker.locator("input[type=text]").fill(text)

    def open_picker(self, key, text):
        """It closes again if an earlier command is late in giving an editor the focus."""
        for _ in range(3):
            self.page.keyboard.press(key)
            with contextlib.suppress(NotInTime):
                return self.picker.locator("input[type=text]").fill(text, timeout=15_000)
        return self.type_in_picker(text)

    def pick(self, label):
        rows = self.picker.locator(".monaco-list-row")
        rows.filter(has=self.page.get_by_text(label, exact=True)).first.click()

    def answer(self, text):
        self.type_in_picker(text)
        self.page.keyboard.press("Enter")
        expect(self.picker).to_be_hidden()

    def command(self, title):
        self.open_picker("F1", ">" + title)
        self.pick(title)

    def show_side_view(self, name):
        tab = self.page.locator(".activitybar").get_by_role("tab", name=name)
        if tab.get_attribute("aria-expanded") != "true":
            tab.click()
            self.page.mouse.move(0, 0)  # The tab's tooltip would cover the view.

    def turn_to(self, name):
        self.page.locator(".tab").get_by_text(name, exact=True).first.click()

    def open(self, name):
        self.show_side_view("Explorer")
        self.page.locator(".explorer-item").get_by_text(name, exact=True).dblclick()
        expect(self.active_tab).to_contain_text(name)

    def reload(self):
        self.page.evaluate("window.isOld = true")
        self.command("Developer: Reload Window")
        self.page.wait_for_function("!window.isOld")

    def lens(self, title):
        """Until it has its command, a lens is drawn as plain text."""
        return self.source.locator(".codelens-decoration a").filter(has_text=title)

    def click_lens(self, title):
        self.lens(title).click()

    def go_to(self, text, script=SCRIPT, lines_added=0):
        line, column = place_of(text, script)
        line += lines_added
        self.turn_to(script.name)
        self.open_picker("Control+g", f":{line}:{column}")
        self.page.keyboard.press("Enter")
        expect(self.picker).to_be_hidden()
        self.expect_cursor(line)

    def expect_cursor(self, line):
        expect(self.page.locator('[id="status.editor.selection"]')).to_contain_text(f"Ln {line},")

    def hover(self, text, script=SCRIPT):
        self.go_to(text, script)
        self.page.keyboard.press("Control+k")
        self.page.keyboard.press("Control+i")
        return self.page.locator(".monaco-editor .monaco-hover:visible")

    def cursor_line(self):
        """The text of the line that has the cursor, in the active editor."""
        return self.active.evaluate(
            """editor => {
              const top = editor.querySelector(".cursor")?.style.top;
              const lines = [...editor.querySelectorAll(".view-line")];
              return lines.find(line => line.style.top === top)?.textContent ?? "";
            }"""
        ).replace("\xa0", " ")

    def row(self, text):
        return self.page.locator(".sidebar .monaco-list-row").filter(has_text=text).first

    def picture(self):
        return self.page.frame_locator("iframe.webview").frame_locator("#active-frame")

    def reset(self):
        """Back to the script as it is on disk, alone and captured."""
        self.page.keyboard.press("Escape")
        self.turn_to(SCRIPT.name)
        if self.page.locator(".tab.dirty").count():
            self.command("File: Revert File")
        if self.page.locator(".editor-group-container").count() > 1:
            self.command("View: Close Editors in Other Groups")
        expect(self.status).to_contain_text(re.compile("train, rank .: up to date"))
