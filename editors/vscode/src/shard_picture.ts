// Draws which part of a DTensor each rank holds, as a page without scripts.

import type { Dimension, Mesh, Piece, Shards, Tensor } from "./protocol";
import { product, spellBytes, spellShape } from "./text";

const MOST_SEGMENTS = 9;
const MOST_RANKS = 32;
const MOST_INTERVALS = 4;
const COLOURS = 8;

/** A stretch of one dimension. One without a piece stands for many that are left out. */
interface Segment {
  begin: number;
  end: number;
  piece?: Piece;
}

interface Cut extends Dimension {
  index: number;
}

export function shardPage({ target, rank, stale, tensors }: Shards, style: string): string {
  return `<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>${style}</style></head><body>
${stale ? `<p class="stale">Stale: the code has changed since it ran.</p>` : ""}
${tensors.map((tensor) => (tensor.mesh ? section(tensor, tensor.mesh) : "")).join("<hr>")}
<p class="note">In bold: rank ${rank} of ${escape(target)}.</p>
</body></html>`;
}

function section(tensor: Tensor, mesh: Mesh): string {
  const cuts = (tensor.layout ?? []).map((dimension, index) => ({ ...dimension, index }));
  const grids = faces(cuts).map(([rows, columns]) => grid(rows, columns, mesh));
  return `<h2><code>${escape(tensor.name)}: ${escape(tensor.type)}</code></h2>
${legend(tensor, mesh)}${grids.join("")}${rankTable(tensor, mesh, cuts)}`;
}

function legend(tensor: Tensor, mesh: Mesh): string {
  const rows = tensor.axes.map(({ kind, text, dim }, axis) => {
    const meaning = {
      shard: `cuts dimension ${dim ?? 0}`,
      replicate: "each rank holds a copy",
      partial: "each rank holds a term that is still to be reduced",
    }[kind];
    return `<tr><th>${escape(mesh.names[axis] ?? "")} (${mesh.shape[axis] ?? 0})</th>
<td><code>${escape(text)}</code></td><td>${meaning}</td></tr>`;
  });
  return `<table class="legend">${rows.join("")}</table>`;
}

/**
 * The dimensions that are cut, two to a grid. A single one is drawn against the last dimension that
 * is whole, to look like the matrix that it is.
 */
function faces(dimensions: Cut[]): [Cut | undefined, Cut][] {
  const shown = dimensions.filter(({ axes }) => axes.length > 0);
  const whole = dimensions.filter(({ axes }) => axes.length === 0);
  while (shown.length < 2 && whole.length > 0) shown.push(...whole.splice(-1));
  shown.sort((one, other) => one.index - other.index);
  const pairs: [Cut | undefined, Cut][] = [];
  while (shown.length > 0) {
    const [first, second] = shown.splice(0, 2);
    if (first) pairs.push(second ? [first, second] : [undefined, first]);
  }
  return pairs;
}

function segments(dimension: Dimension): Segment[] {
  const all: Segment[] = dimension.pieces
    .flatMap((piece) => piece.intervals.map(([begin, end]) => ({ begin, end, piece })))
    .sort((one, other) => one.begin - other.begin);
  if (all.length <= MOST_SEGMENTS) return all;
  const head = all.slice(0, MOST_SEGMENTS - 3);
  const tail = all.slice(-2);
  return [...head, { begin: head.at(-1)?.end ?? 0, end: tail[0]?.begin ?? 0 }, ...tail];
}

function grid(rows: Cut | undefined, columns: Cut, mesh: Mesh): string {
  const across = segments(columns);
  const down = rows ? segments(rows) : [undefined];
  if (across.length === 0 || down.length === 0) return "";
  const cells = down.map((row) => {
    const boxes = across.map((column) => {
      if (!column.piece || (row && !row.piece)) return `<div class="gap">…</div>`;
      const held = [...holders(rows, row?.piece), ...holders(columns, column.piece)];
      return box(held, mesh);
    });
    return `<div class="tick row">${row ? span(row) : ""}</div>${boxes.join("")}`;
  });
  const title = (cut: Cut, arrow: string) => `${arrow} dimension ${cut.index} (${cut.size})`;
  const style =
    `grid-template-columns: auto ${tracks(across, "min-content")};` +
    `grid-template-rows: auto ${rows ? tracks(segments(rows), "min-content") : "3.5em"};` +
    (rows ? "min-height: 13em" : "");
  return `<figure><figcaption>${rows ? `${title(rows, "↓")} &emsp; ` : ""}${title(columns, "→")}
</figcaption><div class="grid" style="${style}"><div></div>
${across.map((column) => `<div class="tick">${span(column)}</div>`).join("")}${cells.join("")}
</div></figure>`;
}

/** Sizes in proportion to the lengths. */
function tracks(all: Segment[], least: string): string {
  const longest = Math.max(...all.map(({ begin, end, piece }) => (piece ? end - begin : 0)));
  return all
    .map(({ begin, end, piece }) =>
      piece ? `minmax(${least}, ${(end - begin) / longest}fr)` : "auto",
    )
    .join(" ");
}

/** Pairs of a mesh axis and the coordinate on it. */
function holders(cut: Dimension | undefined, piece: Piece | undefined): [number, number][] {
  return cut?.axes.map((axis, position) => [axis, piece?.coordinate[position] ?? 0]) ?? [];
}

function box(held: [number, number][], mesh: Mesh): string {
  held.sort(([one], [other]) => one - other);
  const isShownRank = held.every(([axis, at]) => mesh.coordinate[axis] === at);
  const words = held.map(([axis, at]) => `<span>${escape(mesh.names[axis] ?? "")} ${at}</span>`);
  return `<div class="shard ${colour(held, mesh)}${isShownRank ? " shown" : ""}">
${words.join(" ") || "every rank"}</div>`;
}

function colour(held: [number, number][], mesh: Mesh): string {
  const ordinal = held.reduce((sum, [axis, at]) => sum * (mesh.shape[axis] ?? 1) + at, 0);
  return `colour${ordinal % COLOURS}`;
}

function rankTable(tensor: Tensor, mesh: Mesh, cuts: Cut[]): string {
  const count = product(mesh.shape);
  const shown = mesh.coordinate.reduce((sum, at, axis) => sum * (mesh.shape[axis] ?? 1) + at, 0);
  const first = Array.from({ length: count > MOST_RANKS ? MOST_RANKS / 2 : count }, (_, i) => i);
  const positions = [...new Set([...first, shown, count - 1])].sort((one, other) => one - other);
  const rows = positions.map((position, i) => {
    const coordinate = mesh.shape.map(
      (size, axis) => Math.floor(position / product(mesh.shape.slice(axis + 1))) % size,
    );
    const skipped = position - (positions[i - 1] ?? -1) - 1;
    const gap = `<tr><td class="gap" colspan="${mesh.shape.length + 3}">${skipped} more</td></tr>`;
    const isShownRank = position === shown && mesh.coordinate.length > 0;
    return (skipped > 0 ? gap : "") + rankRow(tensor, cuts, coordinate, isShownRank);
  });
  const axes = mesh.names.map((name) => `<th>${escape(name)}</th>`).join("");
  return `<table class="ranks"><tr>${axes}<th>holds</th><th>local</th><th>size</th></tr>
${rows.join("")}</table>`;
}

function rankRow(tensor: Tensor, cuts: Cut[], coordinate: number[], isShownRank: boolean): string {
  const held = cuts.map(
    ({ axes, pieces }) =>
      pieces.find((piece) => axes.every((axis, i) => piece.coordinate[i] === coordinate[axis]))
        ?.intervals ?? [],
  );
  const shape = held.map((intervals) => intervals.reduce((sum, [from, to]) => sum + to - from, 0));
  const slices = held.map((intervals, i) => (shape[i] === cuts[i]?.size ? ":" : slice(intervals)));
  const bytes = product(shape) * tensor.itemBytes;
  return `<tr class="${isShownRank ? "shown" : ""}">${coordinate.map((at) => `<td>${at}</td>`).join("")}
<td>${bytes === 0 ? "nothing" : `<code>[${slices.join(", ") || "..."}]</code>`}</td>
<td><code>${escape(spellShape(tensor.dtype, shape))}</code></td><td>${spellBytes(bytes)}</td></tr>`;
}

function slice(intervals: [number, number][]): string {
  const parts = intervals.map(([begin, end]) => span({ begin, end }));
  if (parts.length > MOST_INTERVALS) parts.splice(2, parts.length - 3, "…");
  return parts.join(" + ");
}

function span({ begin, end }: Segment): string {
  return `${begin}:${end}`;
}

function escape(text: string): string {
  return text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}
