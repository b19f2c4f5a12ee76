// The side view: mesh, modules and collectives.

import * as vscode from "vscode";
import type { Location } from "vscode-languageclient";

import { command, showSource } from "./command";
import { collectiveRows, meshRow, moduleRow, type Row } from "./overview_items";
import type { Overview } from "./protocol";
import type { Server } from "./server";

export function registerOverview(server: Server): vscode.Disposable[] {
  const mesh = new Tree("shardlens.mesh", "The script made no device mesh.");
  const modules = new Tree("shardlens.modules", "The script made no modules.");
  const collectives = new Tree("shardlens.collectives", "This rank ran no collectives.");
  const trees = [mesh, modules, collectives];

  let latest = 0;
  const refresh = async () => {
    if (!trees.some(({ view }) => view.visible)) return;
    const turn = ++latest;
    const { target, rank, message } = server.status;
    const overview = target
      ? await server.request<Overview | null>("shardlens/overview").catch(() => null)
      : null;
    if (turn !== latest) return;
    mesh.show(overview?.meshes.map((one) => meshRow(one, overview.rank)));
    modules.show(overview?.modules.map((root) => moduleRow(root)));
    // A run's collectives are listed when it has ended.
    const areKnown = overview?.collectives.length || server.status.state !== "capturing";
    collectives.show(overview && areKnown ? collectiveRows(overview.collectives) : undefined);
    if (target && !overview) mesh.view.message = message;
    mesh.view.description = overview?.target ?? target ?? undefined;
    const subject = `rank ${overview?.rank ?? rank}${overview?.stale ? ", stale" : ""}`;
    modules.view.description = collectives.view.description = subject;
  };

  return [
    ...trees.flatMap(({ view }) => [view, view.onDidChangeVisibility(refresh)]),
    server.onStatus(refresh),
    command("showLocation", (location: Location) => showSource(location)),
  ];
}

class Tree {
  readonly view: vscode.TreeView<Row>;
  private readonly changed = new vscode.EventEmitter<undefined>();
  private rows: Row[] = [];

  constructor(
    id: string,
    private readonly whenEmpty: string,
  ) {
    this.view = vscode.window.createTreeView(id, {
      treeDataProvider: {
        onDidChangeTreeData: this.changed.event,
        getTreeItem: (row: Row) => row,
        getChildren: (row?: Row) => (row ? row.children : this.rows),
      },
    });
  }

  /** Undefined while nothing is known. */
  show(rows: Row[] | undefined): void {
    this.view.message = rows?.length === 0 ? this.whenEmpty : undefined;
    if (JSON.stringify(rows ?? []) === JSON.stringify(this.rows)) return;
    this.rows = rows ?? [];
    this.changed.fire(undefined);
  }
}
