import * as path from "node:path";
import * as vscode from "vscode";
import type { Location } from "vscode-languageclient";

/** "512 B", "1.5 GiB", as the server writes sizes. */
export function spellBytes(bytes: number): string {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const tenths = (value: number) => Math.round(value * 10) / 10;
  let unit = 0;
  while (tenths(bytes / 1024 ** unit) >= 1024 && unit + 1 < units.length) unit++;
  return `${tenths(bytes / 1024 ** unit)} ${units[unit] ?? ""}`;
}

export function spellShape(dtype: string, shape: number[]): string {
  return `${dtype}[${shape.join(", ")}]`;
}

/** "train.py:18". */
export function spellLine({ uri, range }: Location): string {
  return `${path.basename(vscode.Uri.parse(uri).path)}:${range.start.line + 1}`;
}

export function product(numbers: number[]): number {
  return numbers.reduce((result, number) => result * number, 1);
}

/** Notifications turn `[text](command:...)` into a link, and labels `$(name)` into an icon. */
export function inert(text: string): string {
  return text.replaceAll("](", "]\u200b(").replaceAll("$(", "$\u200b(");
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** As `splitWords` reads it. */
export function quoted(word: string): string {
  return /^[^\s"']+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}

/** Quotes keep a word with spaces together. */
export function splitWords(text: string): string[] {
  const words = text.match(/(?:"[^"]*"|'[^']*'|\S)+/g) ?? [];
  return words.map((word) => word.replace(/"([^"]*)"|'([^']*)'/g, "$1$2"));
}
