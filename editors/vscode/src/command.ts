import * as vscode from "vscode";
import type { Location, Range } from "vscode-languageclient";

import { inert, messageOf } from "./text";

/** Registers `shardlens.NAME`. What it throws is shown to the user as a sentence. */
export function command(name: string, run: (...args: never[]) => unknown): vscode.Disposable {
  return vscode.commands.registerCommand(`shardlens.${name}`, async (...args: never[]) => {
    try {
      await run(...args);
    } catch (error) {
      void vscode.window.showErrorMessage(`shardlens: ${inert(messageOf(error))}`);
    }
  });
}

export function toRange({ start, end }: Range): vscode.Range {
  return new vscode.Range(start.line, start.character, end.line, end.character);
}

/** Opens a document of the server beside the source, in the group that has one already. */
export function showGenerated(
  uri: vscode.Uri,
  selection?: vscode.Range,
): Thenable<vscode.TextEditor> {
  const other = vscode.window.visibleTextEditors.find(
    ({ document }) => document.uri.scheme === "shardlens",
  );
  return vscode.window.showTextDocument(uri, {
    viewColumn: other?.viewColumn ?? vscode.ViewColumn.Beside,
    selection,
  });
}

/** Goes to the user's code, in the group that shows it, and never on top of a graph. */
export async function showSource(location: Location, preserveFocus = false): Promise<void> {
  const uri = vscode.Uri.parse(location.uri);
  const editors = vscode.window.visibleTextEditors;
  const beside =
    editors.find(({ document }) => document.uri.toString() === uri.toString()) ??
    editors.find(({ document }) => document.languageId === "python");
  await vscode.window.showTextDocument(uri, {
    viewColumn: beside?.viewColumn ?? vscode.ViewColumn.One,
    selection: toRange(location.range),
    preserveFocus,
  });
}
