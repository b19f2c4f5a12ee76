// Choosing the rank: by its number, its stage or its place in the mesh.

import * as vscode from "vscode";

import { command } from "./command";
import type { Server } from "./server";
import { inert } from "./text";

export function registerRanks(server: Server): vscode.Disposable {
  return command("selectRank", async () => {
    const answer = await askForRank(server);
    if (answer) await server.execute("shardlens.selectRank", argumentFor(answer));
  });
}

/** "5", or positions as in "stage=1 tp=2". */
function argumentFor(answer: string): object {
  if (/^\d+$/.test(answer)) return { rank: Number(answer) };
  const position = /([^\s,=]+)\s*[= ]\s*(\d+)[\s,]*/g;
  if (answer.replace(position, "") !== "") {
    throw new Error(`"${answer}" is neither a rank nor a place, such as: stage=1 tp=2`);
  }
  const pairs = [...answer.matchAll(position)].map(([, axis, at]) => [axis, Number(at)]);
  return { coordinate: Object.fromEntries(pairs) as object };
}

function askForRank(server: Server): Promise<string | undefined> {
  const { targets, target, rank, ranks, places, axes, message } = server.status;
  const worldSize = targets.find(({ name }) => name === target)?.worldSize;
  if (worldSize === undefined) throw new Error(message);
  const recorded = ranks.map((number, index) => ({
    label: `rank ${number}`,
    description: inert([places[index], number === rank && "shown now"].filter(Boolean).join(" · ")),
    answer: String(number),
  }));
  const picker = vscode.window.createQuickPick<vscode.QuickPickItem & { answer: string }>();
  picker.title = inert(`Rank of ${target ?? ""}. From 0 to ${worldSize - 1}`);
  const example = axes.map(({ name, size }) => `${name}=${size - 1}`).join(" ");
  picker.placeholder = `Pick a recorded rank, or type any number${example && `, or a place: ${example}`}`;
  picker.items = recorded;
  picker.activeItems = recorded.filter(({ answer }) => answer === String(rank));
  // What is typed is the answer, and no filter: "5" must not pick rank 56.
  picker.onDidChangeValue((value) => {
    const answer = value.trim();
    picker.items = answer ? [{ label: inert(answer), alwaysShow: true, answer }] : recorded;
  });
  return new Promise((resolve) => {
    picker.onDidAccept(() => {
      resolve(picker.value.trim() || picker.selectedItems[0]?.answer);
      picker.hide();
    });
    picker.onDidHide(() => {
      resolve(undefined);
      picker.dispose();
    });
    picker.show();
  });
}
