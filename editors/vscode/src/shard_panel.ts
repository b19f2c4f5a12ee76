import * as vscode from "vscode";

import { placeOf } from "./client";
import { command } from "./command";
import type { Row } from "./overview_items";
import type { Place, Shards, ShardsParams } from "./protocol";
import type { Server } from "./server";
import { shardPage } from "./shard_picture";

/** One panel shows the picture of the tensor that was last asked for, and follows each capture. */
export function registerShardPanel(
  server: Server,
  context: vscode.ExtensionContext,
): vscode.Disposable[] {
  const styleSheet = vscode.Uri.joinPath(context.extensionUri, "media", "shards.css");
  let panel: vscode.WebviewPanel | undefined;
  let shown: { params: ShardsParams; shards: Shards; style: string; offset?: number } | undefined;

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
    const params = paramsFor(subject);
    const offset =
      "position" in params
        ? documentOf(params)?.offsetAt(
            new vscode.Position(params.position.line, params.position.character),
          )
        : undefined;
    const shards = await server.request<Shards | null>("shardlens/shards", params);
    if (!shards?.tensors[0]) {
      void vscode.window.showInformationMessage("shardlens: there is no DTensor at the cursor");
      return;
    }
    const style = new TextDecoder().decode(await vscode.workspace.fs.readFile(styleSheet));
    shown = { params, shards, style, offset };
    panel ??= createPanel();
    panel.title = `Shards of ${shards.tensors[0].name}`;
    panel.webview.html = shardPage(shards, style);
    panel.reveal(undefined, true);
  };

  /** Keeps the place on its expression. */
  const move = ({ document, contentChanges }: vscode.TextDocumentChangeEvent) => {
    if (shown?.offset === undefined || !("position" in shown.params)) return;
    if (documentOf(shown.params) !== document) return;
    for (const { rangeOffset, rangeLength, text } of contentChanges) {
      if (rangeOffset + rangeLength <= shown.offset) shown.offset += text.length - rangeLength;
    }
    shown.params = placeOf(document, document.positionAt(shown.offset));
  };

  /** After an edit, another expression may stand at the place. */
  const refresh = async () => {
    const asked = panel && shown;
    if (!asked) return;
    const now = await server
      .request<Shards | null>("shardlens/shards", asked.params)
      .catch(() => null);
    if (!panel || shown !== asked) return;
    const isSame = now && now.tensors[0]?.name === asked.shards.tensors[0]?.name;
    asked.shards = isSame ? now : { ...asked.shards, stale: true };
    panel.webview.html = shardPage(asked.shards, asked.style);
  };

  return [
    command("showShards", show),
    server.onStatus(refresh),
    vscode.workspace.onDidChangeTextDocument(move),
    new vscode.Disposable(() => void panel?.dispose()),
  ];
}

function documentOf({ textDocument }: Place): vscode.TextDocument | undefined {
  // A hover's link has lost the escapes of its URI.
  const wanted = vscode.Uri.parse(textDocument.uri).toString();
  return vscode.workspace.textDocuments.find(({ uri }) => uri.toString() === wanted);
}

/** From a hover's link or a row of the side view; a menu passes the document's URI. */
function paramsFor(subject?: ShardsParams | Row): ShardsParams {
  if (subject && "position" in subject) return subject;
  if (subject && "shards" in subject && subject.shards) return subject.shards;
  const editor = vscode.window.activeTextEditor;
  if (!editor) throw new Error("put the cursor on a DTensor first");
  return placeOf(editor.document, editor.selection.active);
}
