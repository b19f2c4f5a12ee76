import * as vscode from "vscode";

import { command } from "./command";
import { registerDocuments } from "./documents";
import { onInterpreterChange } from "./environment";
import { registerEstimates } from "./estimates";
import { registerEvidence } from "./evidence";
import { registerGraph } from "./graph";
import { registerOverview } from "./overview";
import { registerRanks } from "./ranks";
import { Server } from "./server";
import { registerShardPanel } from "./shard_panel";
import { registerStatusBar } from "./status_bar";
import { registerTargets } from "./targets";

let running: Server | undefined;

export function activate(context: vscode.ExtensionContext): void {
  const server = (running = new Server(context));
  context.subscriptions.push(
    server.log,
    ...registerStatusBar(server),
    ...registerTargets(server),
    registerRanks(server),
    ...registerDocuments(server, context.workspaceState),
    ...registerGraph(server),
    registerEvidence(server),
    ...registerEstimates(server),
    ...registerOverview(server),
    ...registerShardPanel(server, context),
    command("restart", () => server.restart()),
    command("toggleInlayHints", toggleInlayHints),
    onInterpreterChange(() => server.sendSettings()),
    vscode.workspace.onDidGrantWorkspaceTrust(() => server.restart()),
    vscode.workspace.onDidChangeConfiguration(async (change) => {
      if (change.affectsConfiguration("shardlens.path")) await server.restart();
      else if (change.affectsConfiguration("shardlens")) await server.sendSettings();
    }),
  );
  void server.restart();
}

export async function deactivate(): Promise<void> {
  await running?.stop();
}

/** Changes the setting where it is decided, so as to write no file into the project unasked. */
async function toggleInlayHints(): Promise<void> {
  const settings = vscode.workspace.getConfiguration("shardlens");
  const inWorkspace = settings.inspect("inlayHints")?.workspaceValue !== undefined;
  await settings.update("inlayHints", !settings.get("inlayHints"), !inWorkspace);
}
