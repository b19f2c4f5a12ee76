// The estimate of the current target, and `shardlens compare` on it.

import { execFile } from "node:child_process";
import * as vscode from "vscode";

import { command } from "./command";
import type { CommandLine } from "./protocol";
import type { Server } from "./server";
import { currentTarget } from "./targets";
import { inert, splitWords } from "./text";

export function registerEstimates(server: Server): vscode.Disposable[] {
  const output = vscode.window.createOutputChannel("shardlens compare");
  let typed: string | undefined;
  const compare = async () => {
    const { name, worldSize } = await currentTarget(server);
    const commandLine = await server.request<CommandLine>("shardlens/compareCommandLine");
    const answer = await vscode.window.showInputBox({
      title: `Compare settings of ${inert(name)}, as its files are saved`,
      prompt: "What to vary, as in: --vary tp=1,2,4 -- --tp {tp}",
      value: typed ?? `--world-size ${worldSize},${2 * worldSize}`,
    });
    if (!answer) return;
    typed = answer;
    const printed = await vscode.window.withProgress(
      {
        title: `Comparing settings of ${inert(name)}`,
        location: vscode.ProgressLocation.Notification,
        cancellable: true,
      },
      (_, token) => run(commandLine, splitWords(answer), token),
    );
    if (printed === undefined) return;
    output.replace(`${name}: ${answer}\n\n${printed}`);
    output.show(true);
  };
  return [
    output,
    command("openEstimate", (file?: object) =>
      server.execute("shardlens.openEstimate", file && "textDocument" in file ? file : {}),
    ),
    command("compareSettings", compare),
  ];
}

/** All that it prints, whatever its exit status; undefined if it is cancelled. */
function run(
  { program, args, cwd }: CommandLine,
  words: string[],
  token: vscode.CancellationToken,
) {
  return new Promise<string | undefined>((resolve) => {
    const child = execFile(program, [...args, ...words], { cwd }, (error, stdout, stderr) => {
      resolve(token.isCancellationRequested ? undefined : stdout + stderr || error?.message);
    });
    token.onCancellationRequested(() => child.kill());
  });
}
