// Walks the places that a finding rests on.

import * as vscode from "vscode";

import { placeOf } from "./client";
import { command, showSource } from "./command";
import type { Evidence } from "./protocol";
import type { Server } from "./server";
import { inert, spellLine } from "./text";

export function registerEvidence(server: Server): vscode.Disposable {
  return command("walkEvidence", async () => {
    const editor = vscode.window.activeTextEditor;
    if (!editor) return;
    const { document, selection, viewColumn } = editor;
    const place = placeOf(document, selection.active);
    const evidence = await server.request<Evidence | null>("shardlens/evidence", place);
    if (!evidence) throw new Error("this file has no finding");
    const steps = evidence.steps.map(({ location, message }, index) => ({
      label: inert(`${index + 1}. ${message}`),
      description: inert(spellLine(location)),
      location,
    }));
    let previewed = Promise.resolve();
    const chosen = await vscode.window.showQuickPick(steps, {
      title: inert(`${evidence.rule}: ${evidence.message}`),
      placeHolder: "The arrow keys walk the evidence. Enter stays there, and Escape goes back.",
      onDidSelectItem: ({ location }: (typeof steps)[number]) =>
        (previewed = previewed.then(() => showSource(location, true))),
    });
    await previewed;
    if (chosen) await showSource(chosen.location);
    else await vscode.window.showTextDocument(document, { selection, viewColumn });
  });
}
