// The documents that the server writes. They outlast a restart of the server and of the window.

import * as vscode from "vscode";
import type { Location } from "vscode-languageclient";

import { placeOf } from "./client";
import { command, showSource } from "./command";
import type { Server } from "./server";

export function registerDocuments(server: Server, memory: vscode.Memento): vscode.Disposable[] {
  const changed = new vscode.EventEmitter<vscode.Uri>();
  return [
    ...keepOverReload(server, memory),
    vscode.workspace.registerTextDocumentContentProvider("shardlens", {
      onDidChange: changed.event,
      provideTextDocumentContent: async (uri) => {
        const params = { uri: uri.toString() };
        return (await server.request<{ text: string }>("workspace/textDocumentContent", params))
          .text;
      },
    }),
    server.onDocumentChange((uri) => {
      changed.fire(uri);
    }),
    // VS Code drops a change that comes between the first text and the document's opening.
    vscode.workspace.onDidOpenTextDocument(({ uri }) => {
      if (uri.scheme === "shardlens") changed.fire(uri);
    }),
    server.onStart(() => {
      for (const { uri } of vscode.workspace.textDocuments) {
        if (uri.scheme === "shardlens") changed.fire(uri);
      }
    }),
    command("showInSource", () => showInSource(server)),
    command("openOutput", () => server.execute("shardlens.openOutput")),
    command("openHang", (file?: object) =>
      server.execute("shardlens.openHang", file && "textDocument" in file ? file : {}),
    ),
    command("compareWithCommit", () => server.execute("shardlens.compareWithCommit")),
  ];
}

/** VS Code restores no tab that only an extension can fill. */
function keepOverReload(server: Server, memory: vscode.Memento): vscode.Disposable[] {
  let missing = memory.get<{ uri: string; viewColumn: vscode.ViewColumn }[]>("documents", []);
  const inSight = () =>
    vscode.window.tabGroups.all.flatMap(({ activeTab, viewColumn }) => {
      const uri = activeTab?.input instanceof vscode.TabInputText ? activeTab.input.uri : undefined;
      return uri?.scheme === "shardlens" ? [{ uri: uri.toString(), viewColumn }] : [];
    });
  return [
    vscode.window.tabGroups.onDidChangeTabs(() => memory.update("documents", inSight())),
    server.onStart(async () => {
      const wanted = missing;
      missing = [];
      for (const { uri, viewColumn } of wanted) {
        // The output of a target that is gone cannot be opened, and is left out.
        await vscode.window
          .showTextDocument(vscode.Uri.parse(uri), { viewColumn, preserveFocus: true })
          .then(undefined, () => undefined);
      }
    }),
  ];
}

async function showInSource(server: Server): Promise<void> {
  const editor = vscode.window.activeTextEditor;
  if (!editor) return;
  const place = placeOf(editor.document, editor.selection.active);
  const location = await server.request<Location | null>("textDocument/definition", place);
  if (location) await showSource(location);
  else vscode.window.setStatusBarMessage("shardlens: no code of yours is behind this line", 5000);
}
