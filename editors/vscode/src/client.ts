import * as vscode from "vscode";
import {
  type DynamicFeature,
  type InitializeParams,
  LanguageClient,
  type Middleware,
  RevealOutputChannelOn,
  type StaticFeature,
  WorkDoneProgress,
} from "vscode-languageclient/node";

import { showGenerated } from "./command";
import type { Place } from "./protocol";
import { inert } from "./text";

/** The language client, with the capabilities that docs/lsp.md adds. */
export class Client extends LanguageClient {
  constructor(program: string, settings: object, log: vscode.OutputChannel) {
    super(
      "shardlens",
      { command: program, args: ["serve"] },
      {
        documentSelector: [
          { scheme: "file", language: "python" },
          { scheme: "shardlens", language: "shardlens" },
        ],
        initializationOptions: settings,
        outputChannel: log,
        revealOutputChannelOn: RevealOutputChannelOn.Never,
        middleware: {
          provideHover: withCommandLinks,
          provideCodeLenses: withTooltips,
          window: {
            showDocument: async ({ uri }) => {
              await showGenerated(vscode.Uri.parse(uri));
              return { success: true };
            },
          },
        },
      },
    );
  }

  /** Passes on what the server reports under `token`. */
  onWorkDone(token: string, progress: vscode.Progress<{ message?: string; increment: number }>) {
    let done = 0;
    return this.onProgress(WorkDoneProgress.type, token, (report) => {
      if (report.kind === "end") return;
      const percentage = report.percentage ?? done;
      progress.report({ message: inert(report.message ?? ""), increment: percentage - done });
      done = percentage;
    });
  }

  protected override fillInitializeParams(params: InitializeParams): void {
    super.fillInitializeParams(params);
    params.capabilities.experimental = { shardlens: true, commandLinks: true, didFocus: true };
    Object.assign(params.capabilities.workspace ?? {}, { textDocumentContent: {} });
  }

  /** The extension registers the server's commands itself, to ask for their arguments. */
  override registerFeature(feature: StaticFeature | DynamicFeature<unknown>): void {
    const method = "registrationType" in feature ? feature.registrationType.method : undefined;
    if (method !== "workspace/executeCommand") super.registerFeature(feature);
  }
}

export function placeOf(document: vscode.TextDocument, position: vscode.Position): Place {
  return {
    textDocument: { uri: document.uri.toString() },
    position: { line: position.line, character: position.character },
  };
}

const withTooltips: Middleware["provideCodeLenses"] = async (document, token, next) => {
  const lenses = await next(document, token);
  for (const lens of lenses ?? []) {
    if (lens.command)
      lens.command.tooltip = (lens as { data?: { tooltip?: string } }).data?.tooltip;
  }
  return lenses;
};

const withCommandLinks: Middleware["provideHover"] = async (document, position, token, next) => {
  const hover = await next(document, position, token);
  const contents = hover?.contents[0];
  if (document.languageId === "python" && contents instanceof vscode.MarkdownString) {
    contents.isTrusted = { enabledCommands: ["shardlens.openGraph", "shardlens.showShards"] };
    if (contents.value.includes(": DTensor(")) {
      const query = encodeURIComponent(JSON.stringify([placeOf(document, position)]));
      const separator = contents.value.endsWith("```") ? "\n" : " · ";
      contents.appendMarkdown(`${separator}[show shards](<command:shardlens.showShards?${query}>)`);
    }
  }
  return hover;
};
