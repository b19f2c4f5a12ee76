import * as vscode from "vscode";

import { placeOf } from "./client";
import { command } from "./command";
import type { Row } from "./overview_items";
import type { Shards, ShardsParams } from "./protocol";
import type { Server } from "./server";
import { shardPage } from "./shard_picture";

/** One panel shows the picture of the tensor that was last asked for. */
export function registerShardPanel(
  server: Server,
  context: vscode.ExtensionContext,
): vscode.Disposable[] {
  const styleSheet = vscode.Uri.joinPath(context.extensionUri, "media", "shards.css");
  let panel: vscode.WebviewPanel | undefined;

  const createPanel = () => {
    const created = vscode.window.createWebviewPanel(
      "shardlens.shards",
      "Shards",
      { viewColumn: vscode.ViewColumn.Beside, preserveFocus: true },
      { localResourceRoots: [] },
    );
    created.onDidDispose(() => (panel = undefined));
    return created;
  };

  const show = async (subject?: ShardsParams | Row) => {
    const shards = await server.request<Shards | null>("shardlens/shards", paramsFor(subject));
    if (!shards?.tensors[0]) {
      void vscode.window.showInformationMessage("shardlens: there is no DTensor at the cursor");
      return;
    }
    const style = await vscode.workspace.fs.readFile(styleSheet);
    panel ??= createPanel();
    panel.title = `Shards of ${shards.tensors[0].name}`;
    panel.webview.html = shardPage(shards, new TextDecoder().decode(style));
    panel.reveal(undefined, true);
  };

  return [command("showShards", show), new vscode.Disposable(() => void panel?.dispose())];
}

/** From a hover's link or a row of the side view; a menu passes the document's URI. */
function paramsFor(subject?: ShardsParams | Row): ShardsParams {
  if (subject && "position" in subject) return subject;
  if (subject && "shards" in subject && subject.shards) return subject.shards;
  const editor = vscode.window.activeTextEditor;
  if (!editor) throw new Error("put the cursor on a DTensor first");
  return placeOf(editor.document, editor.selection.active);
}
