// The rows of the side view.

import * as vscode from "vscode";
import type { Location } from "vscode-languageclient";

import type { Collective, Mesh, Module, Parameter, ShardsParams } from "./protocol";
import { product, spellBytes, spellLine, spellShape } from "./text";

export interface Row extends vscode.TreeItem {
  children?: Row[];
  /** What to ask for its picture. */
  shards?: ShardsParams;
}

const { Collapsed, Expanded, None } = vscode.TreeItemCollapsibleState;

export function meshRow(mesh: Mesh, rank: number): Row {
  return {
    label: mesh.names.map((name, axis) => `${name}=${mesh.shape[axis] ?? 0}`).join(", "),
    description: `${product(mesh.shape)} ranks on ${mesh.device}`,
    iconPath: new vscode.ThemeIcon("server"),
    collapsibleState: Expanded,
    children: mesh.names.map((name, axis) => {
      const coordinate = mesh.coordinate[axis];
      const where = coordinate === undefined ? "is not in it" : `is at ${coordinate}`;
      return { label: name, description: `rank ${rank} ${where}` };
    }),
  };
}

export function moduleRow(module: Module, inherited: Location | null = null): Row {
  const location = module.location ?? inherited;
  const children = [
    ...module.parameters.map((parameter) => parameterRow(parameter, module, location)),
    ...module.children.map((child) => moduleRow(child, location)),
  ];
  const each = module.repeats > 1 ? " each" : "";
  const details = [
    module.localBytes > 0 && spellBytes(module.localBytes) + each,
    module.className !== module.name && module.className,
  ];
  return {
    label: module.name,
    description: details.filter(Boolean).join(" · "),
    tooltip: [
      module.path ? `${module.path}: ${module.className}` : module.className,
      `${spellBytes(module.localBytes)} of parameters and buffers on this rank${each}`,
      `${spellBytes(module.globalBytes)} unsharded`,
    ].join("\n"),
    iconPath: new vscode.ThemeIcon(module.repeats > 1 ? "layers" : "symbol-class"),
    collapsibleState: children.length === 0 ? None : module.path ? Collapsed : Expanded,
    command: goTo(location),
    children,
  };
}

function parameterRow(parameter: Parameter, module: Module, location: Location | null): Row {
  const size = spellBytes(parameter.localBytes);
  const placements = parameter.placements || "plain";
  return {
    label: parameter.name,
    description: [placements, spellShape(parameter.dtype, parameter.shape), size].join(" · "),
    tooltip: `${parameter.type}\n${placements}\n${size} on this rank`,
    iconPath: new vscode.ThemeIcon(parameter.buffer ? "symbol-constant" : "symbol-field"),
    contextValue: parameter.mesh ? "dtensor" : undefined,
    shards: { module: module.path, parameter: parameter.name },
    command: goTo(location),
  };
}

/** Those of a step, largest first, and then those of the set-up, folded away. */
export function collectiveRows(collectives: Collective[]): Row[] {
  const setup = collectives.filter(({ phase }) => phase === "setup").map(collectiveRow);
  const rows = collectives.filter(({ phase }) => phase !== "setup").map(collectiveRow);
  if (setup.length > 0) rows.push({ label: "setup", collapsibleState: Collapsed, children: setup });
  return rows;
}

function collectiveRow(collective: Collective): Row {
  const { kind, axis, phase, implicit, module, count, bytes, location } = collective;
  const line = location && spellLine(location);
  const icon = { forward: "arrow-right", backward: "arrow-left" }[phase] ?? "circle-small";
  return {
    label: `${spellBytes(count * bytes)} ${kind} on ${axis}`,
    description: [implicit && "implicit", module || line].filter(Boolean).join(" · "),
    tooltip: [
      `${implicit ? "implicit " : ""}${kind} on ${axis}, ${phase}`,
      `${count} × ${spellBytes(bytes)}`,
      module,
      line,
    ]
      .filter(Boolean)
      .join("\n"),
    iconPath: new vscode.ThemeIcon(
      icon,
      implicit ? new vscode.ThemeColor("list.warningForeground") : undefined,
    ),
    command: goTo(location),
  };
}

function goTo(location: Location | null): vscode.Command | undefined {
  if (!location) return undefined;
  return { title: "Go to source", command: "shardlens.showLocation", arguments: [location] };
}
