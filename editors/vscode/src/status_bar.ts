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

/** VS Code cuts a long item at its end, where the rank and the state stand. */
const LONGEST_NAME = 24;

const MENU = [
  { label: "Capture again", command: "shardlens.capture" },
  { label: "Choose target...", command: "shardlens.selectTarget" },
  { label: "Edit target...", command: "shardlens.editTarget" },
  { label: "Remove target...", command: "shardlens.removeTarget" },
  { label: "Choose rank...", command: "shardlens.selectRank" },
  { label: "Open joint graph", command: "shardlens.openGraph" },
  { label: "Validate", command: "shardlens.validate" },
  { label: "Show the estimate", command: "shardlens.openEstimate" },
  { label: "Compare settings...", command: "shardlens.compareSettings" },
  { label: "Compare with the last commit", command: "shardlens.compareWithCommit" },
  { label: "Show script's output", command: "shardlens.openOutput" },
  { label: "Toggle inlay hints", command: "shardlens.toggleInlayHints" },
  { label: "Restart server", command: "shardlens.restart" },
];

/** The item stays hidden in a project that has nothing to do with shardlens. */
export function registerStatusBar(server: Server): vscode.Disposable[] {
  const item = vscode.window.createStatusBarItem("status", vscode.StatusBarAlignment.Left);
  item.name = "shardlens";
  item.command = "shardlens.showMenu";
  const placeItem = vscode.window.createStatusBarItem("place", vscode.StatusBarAlignment.Left, -1);
  placeItem.name = "shardlens: the rank's place";
  placeItem.command = "shardlens.selectRank";
  placeItem.tooltip = "shardlens: choose another rank";
  const update = () => {
    const { state, target, rank, place, message } = server.status;
    placeItem.text = inert(place);
    if (place) placeItem.show();
    else placeItem.hide();
    const name =
      target && target.length > LONGEST_NAME ? `…${target.slice(1 - LONGEST_NAME)}` : target;
    const subject = name ? `${inert(name)}, rank ${rank}` : "shardlens";
    item.text = `$(${STATES[state].icon}) ${subject}: ${STATES[state].words}`;
    item.tooltip = `shardlens: ${target ? `${target}: ` : ""}${message}`;
    item.backgroundColor =
      state === "failed" ? new vscode.ThemeColor("statusBarItem.errorBackground") : undefined;
    const document = vscode.window.activeTextEditor?.document;
    const couldCapture = document && isUncapturedScript(document, server.status);
    if (target || state === "failed" || couldCapture) item.show();
    else item.hide();
  };
  return [
    item,
    placeItem,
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
