// Adding, changing and choosing what is captured.

import * as path from "node:path";
import * as vscode from "vscode";

import { command } from "./command";
import type { Status, Validation } from "./protocol";
import type { Server } from "./server";
import { inert, quoted, splitWords } from "./text";

export function registerTargets(server: Server): vscode.Disposable[] {
  const lensesChanged = new vscode.EventEmitter<void>();
  let known = "";
  const tellFocus = () => {
    const document = vscode.window.activeTextEditor?.document;
    if (document?.languageId !== "python") return;
    void server.notify("shardlens/didFocus", { textDocument: { uri: document.uri.toString() } });
  };
  return [
    command("addTarget", () => addTarget(server)),
    command("capture", () => server.execute("shardlens.capture")),
    command("selectTarget", () => selectTarget(server)),
    command("editTarget", () => editTarget(server)),
    command("removeTarget", () => removeTarget(server)),
    vscode.window.onDidChangeActiveTextEditor(tellFocus),
    server.onStart(tellFocus),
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
  const run = await askHowToRun(
    `Capture ${path.basename(document.fileName)}`,
    /--nproc[-_]per[-_]node[= ](\d+)/.exec(document.getText())?.[1] ?? "8",
  );
  if (run) await server.execute("shardlens.addTarget", { uri: document.uri.toString(), ...run });
}

async function editTarget(server: Server): Promise<void> {
  const { name, worldSize, args } = await currentTarget(server);
  const run = await askHowToRun(`Edit ${inert(name)}`, [worldSize, ...args.map(quoted)].join(" "));
  if (run) await server.execute("shardlens.editTarget", { target: name, ...run });
}

async function removeTarget(server: Server): Promise<void> {
  const current = await currentTarget(server);
  const others = server.status.targets.filter(({ name }) => name !== current.name);
  const target = await pickTarget(
    [current, ...others],
    current.name,
    "Target to remove from the configuration",
  );
  if (target) await server.execute("shardlens.removeTarget", { target });
}

/** Asked for, since the last notification may be from before the user turned to this editor. */
export async function currentTarget(server: Server): Promise<Status["targets"][number]> {
  const { targets, target, message } = await server.request<Status>("shardlens/status");
  const current = targets.find(({ name }) => name === target);
  if (!current) throw new Error(message);
  return current;
}

async function askHowToRun(title: string, value: string) {
  const answer = await vscode.window.showInputBox({
    title,
    prompt: "The world size: how many ranks to simulate. Arguments for the script may follow.",
    value,
    validateInput: (text) =>
      /^\s*[1-9]\d*(\s|$)/.test(text) ? undefined : "Start with a number, as in: 8 --size tiny",
  });
  if (answer === undefined) return undefined;
  const [worldSize, ...args] = splitWords(answer);
  return { worldSize: Number(worldSize), args };
}

async function selectTarget(server: Server): Promise<void> {
  const { targets, target: current } = server.status;
  if (targets.length === 0) return addTarget(server);
  const target = await pickTarget(targets, current, "Target to show");
  if (target) await server.execute("shardlens.selectTarget", { target });
}

async function pickTarget(targets: Status["targets"], current: string | null, title: string) {
  const items = targets.map(({ name, worldSize, args }) => ({
    name,
    label: inert(name),
    description: inert(
      [`world size ${worldSize}`, args.map(quoted).join(" "), name === current && "shown now"]
        .filter(Boolean)
        .join(", "),
    ),
  }));
  return (await vscode.window.showQuickPick(items, { title }))?.name;
}

/** A key binding may pass `backend` and `device`. */
async function validate(server: Server, options: object = {}): Promise<void> {
  const title = `Validating ${inert((await currentTarget(server)).name)}`;
  const result = await server.executeWithProgress<Validation>(title, "shardlens.validate", options);
  if (!result) return;
  const show = result.passed
    ? vscode.window.showInformationMessage
    : vscode.window.showWarningMessage;
  void show(`shardlens: ${inert(`${result.target}: ${result.summary}`)}`, "Details").then(
    (details) => {
      if (details) server.log.show(true);
    },
  );
}
