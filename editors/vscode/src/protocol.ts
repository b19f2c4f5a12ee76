// The server's extensions of LSP, which docs/lsp.md defines.

import type { Location, Position, Range, TextDocumentIdentifier } from "vscode-languageclient";

export interface Status {
  state: "untrusted" | "unconfigured" | "capturing" | "validating" | "current" | "stale" | "failed";
  message: string;
  target: string | null;
  rank: number;
  place: string;
  ranks: number[];
  places: string[];
  axes: { name: string; size: number }[];
  targets: { name: string; script: string | null; worldSize: number; args: string[] }[];
  files: string[];
}

export interface Place {
  textDocument: TextDocumentIdentifier;
  position: Position;
}

export interface GraphOptions {
  level?: "dtensor" | "local";
  part?: "joint" | "forward" | "backward";
  pass?: "none" | "bucket" | "prefetch";
  source?: "auto" | "exported" | "recorded";
}

export interface Graph {
  uri: string;
  nodes: { range: Range; phase: string }[];
  selection: Range | null;
}

export interface Evidence {
  rule: string;
  message: string;
  steps: { location: Location; message: string }[];
}

export interface Overview {
  target: string;
  rank: number;
  stale: boolean;
  meshes: Mesh[];
  modules: Module[];
  collectives: Collective[];
}

export interface Mesh {
  device: string;
  names: string[];
  shape: number[];
  coordinate: number[];
}

export interface Module {
  name: string;
  path: string;
  className: string;
  repeats: number;
  location: Location | null;
  localBytes: number;
  globalBytes: number;
  parameters: Parameter[];
  children: Module[];
}

export interface Parameter extends Tensor {
  buffer: boolean;
  placements: string;
  localBytes: number;
}

export interface Collective {
  kind: string;
  axis: string;
  phase: string;
  implicit: boolean;
  module: string;
  count: number;
  bytes: number;
  location: Location | null;
}

export interface Tensor {
  name: string;
  type: string;
  dtype: string;
  itemBytes: number;
  shape: number[];
  mesh: Mesh | null;
  axes: { kind: "replicate" | "shard" | "partial"; text: string; dim: number | null }[];
  layout?: Dimension[];
}

export interface Dimension {
  size: number;
  axes: number[];
  pieces: Piece[];
}

export interface Piece {
  coordinate: number[];
  intervals: [number, number][];
}

export type ShardsParams = Place | { module: string; parameter: string };

export interface Shards {
  target: string;
  rank: number;
  stale: boolean;
  tensors: Tensor[];
}

export interface Validation {
  target: string;
  passed: boolean;
  summary: string;
}

export interface CommandLine {
  program: string;
  args: string[];
  cwd: string;
}
