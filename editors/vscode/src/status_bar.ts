import * as vscode from "vscode";

import { command } from "./command";
import type { Status } from "./protocol";
import type { Server } from "./server";
import { isUncapturedScript } from "./targets";
import { inert } from "./text";

const STATES: Record<Status["state"], { icon: string; words: string }> = {
  untrusted: { icon: "workspace-untrusted", words: "not trusted" },
  unconfigured: { icon: "circle-outline", words: "no target" },
  capturing: { icon: "sync~spin", words: "capturing" },
  validating: { icon: "sync~spin", words: "validating" },
  current: { icon: "check", words: "up to date" },
  stale: { icon: "history", words: "stale" },
  failed: { icon: "error", words: "failed" },
};

const MENU = [
  { label: "Capture again", command: "shardlens.capture" },
  { label: "Choose target...", command: "shardlens.selectTarget" },
  { label: "Choose rank...", command: "shardlens.selectRank" },
  { label: "Open joint graph", command: "shardlens.openGraph" },
  { label: "Validate", command: "shardlens.validate" },
  { label: "Show script's output", command: "shardlens.openOutput" },
  { label: "Toggle inlay hints", command: "shardlens.toggleInlayHints" },
  { label: "Restart server", command: "shardlens.restart" },
];

/** The item stays hidden in a project that has nothing to do with shardlens. */
export function registerStatusBar(server: Server): vscode.Disposable[] {
  const item = vscode.window.createStatusBarItem("status", vscode.StatusBarAlignment.Left);
  item.name = "shardlens";
  item.command = "shardlens.showMenu";
  const update = () => {
    const { state, target, rank, message } = server.status;
    const subject = target ? `${inert(target)}, rank ${rank}` : "shardlens";
    item.text = `$(${STATES[state].icon}) ${subject}: ${STATES[state].words}`;
    item.tooltip = `shardlens: ${message}`;
    item.backgroundColor =
      state === "failed" ? new vscode.ThemeColor("statusBarItem.errorBackground") : undefined;
    const document = vscode.window.activeTextEditor?.document;
    const couldCapture = document && isUncapturedScript(document, server.status);
    if (target || state === "failed" || couldCapture) item.show();
    else item.hide();
  };
  return [
    item,
    server.onStatus(update),
    vscode.window.onDidChangeActiveTextEditor(update),
    command("showMenu", () => showMenu(server.status)),
  ];
}

async function showMenu({ state, message }: Status): Promise<void> {
  let chosen: string | undefined;
  if (!vscode.workspace.isTrusted) {
    chosen = "workbench.trust.manage";
  } else if (state === "unconfigured") {
    chosen = "shardlens.addTarget";
  } else {
    const options = { title: "shardlens", placeHolder: message };
    chosen = (await vscode.window.showQuickPick(MENU, options))?.command;
  }
  if (chosen) await vscode.commands.executeCommand(chosen);
}
