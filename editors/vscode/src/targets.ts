// Adding and choosing what is captured.

import * as path from "node:path";
import * as vscode from "vscode";

import { command } from "./command";
import type { Status, Validation } from "./protocol";
import type { Server } from "./server";
import { inert } from "./text";

export function registerTargets(server: Server): vscode.Disposable[] {
  const lensesChanged = new vscode.EventEmitter<void>();
  let known = "";
  return [
    command("addTarget", () => addTarget(server)),
    command("capture", () => server.execute("shardlens.capture")),
    command("selectTarget", () => selectTarget(server)),
    command("selectRank", () => selectRank(server)),
    command("validate", (options?: object) => validate(server, options)),
    server.onStatus(({ files, targets }) => {
      const now = JSON.stringify([files, targets, vscode.workspace.isTrusted]);
      if (now !== known) lensesChanged.fire();
      known = now;
    }),
    vscode.languages.registerCodeLensProvider(
      { scheme: "file", language: "python" },
      {
        onDidChangeCodeLenses: lensesChanged.event,
        provideCodeLenses: (document) =>
          isUncapturedScript(document, server.status) && vscode.workspace.isTrusted
            ? [
                new vscode.CodeLens(new vscode.Range(0, 0, 0, 0), {
                  title: "Capture this script with shardlens",
                  command: "shardlens.addTarget",
                }),
              ]
            : [],
      },
    ),
  ];
}

/** Whether the document starts a distributed job, and no target runs it. */
export function isUncapturedScript(document: vscode.TextDocument, status: Status): boolean {
  if (document.languageId !== "python" || document.uri.scheme !== "file") return false;
  if (/\/(site|dist)-packages\//.test(document.uri.path)) return false;
  const known = [...status.files, ...status.targets.map((target) => target.script)];
  if (known.some((uri) => uri && vscode.Uri.parse(uri).path === document.uri.path)) return false;
  const text = document.getText();
  return (
    /\b(init_process_group|init_device_mesh)\(/.test(text) ||
    (/\btorch\.distributed\b|\btorchrun\b/.test(text) && text.includes("__main__"))
  );
}

async function addTarget(server: Server): Promise<void> {
  const editors = [vscode.window.activeTextEditor, ...vscode.window.visibleTextEditors];
  const document = editors.find((editor) => editor?.document.languageId === "python")?.document;
  if (document?.uri.scheme !== "file") {
    throw new Error("open the saved script that you start with torchrun, and try again");
  }
  const answer = await vscode.window.showInputBox({
    title: `Capture ${path.basename(document.fileName)}`,
    prompt: "The world size: how many ranks to simulate. Arguments for the script may follow.",
    value: /--nproc[-_]per[-_]node[= ](\d+)/.exec(document.getText())?.[1] ?? "8",
    validateInput: (text) =>
      /^\s*[1-9]\d*(\s|$)/.test(text) ? undefined : "Start with a number, as in: 8 --size tiny",
  });
  if (answer === undefined) return;
  const [worldSize, ...args] = splitWords(answer);
  await server.execute("shardlens.addTarget", {
    uri: document.uri.toString(),
    worldSize: Number(worldSize),
    args,
  });
}

/** Quotes keep a word with spaces together. */
function splitWords(text: string): string[] {
  const words = text.match(/(?:"[^"]*"|'[^']*'|\S)+/g) ?? [];
  return words.map((word) => word.replace(/"([^"]*)"|'([^']*)'/g, "$1$2"));
}

async function selectTarget(server: Server): Promise<void> {
  const { targets, target: current } = server.status;
  if (targets.length === 0) return addTarget(server);
  const choice = await vscode.window.showQuickPick(
    targets.map(({ name, worldSize }) => ({
      name,
      label: inert(name),
      description: `world size ${worldSize}${name === current ? ", shown now" : ""}`,
    })),
    { title: "Target to show" },
  );
  if (choice) await server.execute("shardlens.selectTarget", { target: choice.name });
}

async function selectRank(server: Server): Promise<void> {
  const { targets, target, rank, message } = server.status;
  const worldSize = targets.find(({ name }) => name === target)?.worldSize;
  if (worldSize === undefined) throw new Error(message);
  const answer = await vscode.window.showInputBox({
    title: "Rank to show in hovers, hints and graphs",
    prompt: `From 0 to ${worldSize - 1}.`,
    value: String(rank),
    validateInput: (text) =>
      /^\d+$/.test(text) && Number(text) < worldSize
        ? undefined
        : `The ranks are 0 to ${worldSize - 1}.`,
  });
  if (answer !== undefined) await server.execute("shardlens.selectRank", { rank: Number(answer) });
}

/** A key binding may pass `backend` and `device`. */
async function validate(server: Server, options: object = {}): Promise<void> {
  const title = `Validating ${inert(server.status.target ?? "")}`;
  const result = await server.executeWithProgress<Validation>(title, "shardlens.validate", options);
  if (!result) return;
  const show = result.passed
    ? vscode.window.showInformationMessage
    : vscode.window.showWarningMessage;
  void show(`shardlens: ${inert(result.summary)}`, "Details").then((details) => {
    if (details) server.log.show(true);
  });
}
