// The documents that the server writes, and the ways between the graph and the source.

import * as vscode from "vscode";
import type { Location } from "vscode-languageclient";

import { placeOf } from "./client";
import { command, showSource, toRange } from "./command";
import type { Graph, GraphOptions, Place } from "./protocol";
import type { Server } from "./server";

const VIEWS: { label: string; description: string; options: GraphOptions }[] = [
  {
    label: "DTensor level",
    description: "ops as written",
    options: { level: "dtensor", pass: undefined },
  },
  {
    label: "Local level",
    description: "one rank's ops and collectives",
    options: { level: "local" },
  },
  { label: "Joint", description: "forward and backward", options: { part: "joint" } },
  { label: "Forward", description: "that part alone", options: { part: "forward" } },
  { label: "Backward", description: "that part alone", options: { part: "backward" } },
  { label: "No pass", description: "as captured", options: { pass: undefined } },
  {
    label: "Bucket pass",
    description: "merge collectives",
    options: { pass: "bucket", level: "local" },
  },
  {
    label: "Prefetch pass",
    description: "start collectives early",
    options: { pass: "prefetch", level: "local" },
  },
  { label: "Recorded", description: "from the eager run", options: { source: "recorded" } },
  {
    label: "Exported",
    description: "traced by Dynamo and AOTAutograd",
    options: { source: "exported" },
  },
];

export function registerGraph(server: Server): vscode.Disposable[] {
  const graphs = new Graphs(server);
  return [
    graphs.highlight,
    vscode.workspace.registerTextDocumentContentProvider("shardlens", {
      onDidChange: server.onDocumentChange,
      provideTextDocumentContent: async (uri) => {
        const params = { uri: uri.toString() };
        return (await server.request<{ text: string }>("workspace/textDocumentContent", params))
          .text;
      },
    }),
    server.onDocumentChange((uri) => {
      editorOf(uri)?.setDecorations(graphs.highlight, []);
    }),
    command("openGraph", (params?: GraphOptions & Partial<Place>) => graphs.open(params)),
    command("selectGraph", () => graphs.select()),
    command("showInGraph", () => graphs.showCursor()),
    command("showInSource", () => showInSource(server)),
    command("openOutput", () => server.execute("shardlens.openOutput")),
  ];
}

class Graphs {
  readonly highlight = vscode.window.createTextEditorDecorationType({
    isWholeLine: true,
    backgroundColor: new vscode.ThemeColor("editor.selectionHighlightBackground"),
    overviewRulerColor: new vscode.ThemeColor("editorOverviewRuler.findMatchForeground"),
    overviewRulerLane: vscode.OverviewRulerLane.Center,
  });
  private options: GraphOptions = { level: "dtensor", part: "joint", source: "recorded" };

  constructor(private readonly server: Server) {}

  /** With a place, marks its nodes and goes to the first; asked again, goes to the next phase's. */
  async open(params: GraphOptions & Partial<Place> = {}): Promise<Graph> {
    const graph = await vscode.window.withProgress(
      { location: vscode.ProgressLocation.Window, title: "shardlens: preparing the graph" },
      () => this.server.request<Graph>("shardlens/graph", { ...this.options, ...params }),
    );
    const uri = vscode.Uri.parse(graph.uri);
    const cursorLine = editorOf(uri)?.selection.active.line;
    const shownPhase = graph.nodes.find(({ range }) => range.start.line === cursorLine)?.phase;
    const node = graph.nodes.find(({ phase }) => phase !== shownPhase) ?? graph.nodes[0];
    const other = vscode.window.visibleTextEditors.find(
      ({ document }) => document.languageId === "shardlens",
    );
    const editor = await vscode.window.showTextDocument(uri, {
      viewColumn: other?.viewColumn ?? vscode.ViewColumn.Beside,
      selection: node && toRange({ start: node.range.start, end: node.range.start }),
    });
    editor.setDecorations(
      this.highlight,
      graph.nodes.map(({ range }) => toRange(range)),
    );
    return graph;
  }

  async showCursor(): Promise<void> {
    const editor = vscode.window.activeTextEditor;
    if (!editor) return;
    const graph = await this.open(placeOf(editor.document, editor.selection.active));
    if (graph.nodes.length === 0) {
      vscode.window.setStatusBarMessage("shardlens: this line made no op of the graph", 5000);
    }
  }

  async select(): Promise<void> {
    const entries = (options: GraphOptions) =>
      Object.entries(options) as [keyof GraphOptions, string | undefined][];
    const items = VIEWS.flatMap((view, index) => {
      const [key, value] = entries(view.options)[0] ?? [];
      const current = key && this.options[key] === value;
      const item = { ...view, iconPath: new vscode.ThemeIcon(current ? "check" : "blank") };
      const startsGroup = key !== entries(VIEWS[index - 1]?.options ?? {})[0]?.[0];
      const heading = { label: key ?? "", kind: vscode.QuickPickItemKind.Separator, options: {} };
      return startsGroup ? [heading, item] : [item];
    });
    const choice = await vscode.window.showQuickPick(items, { title: "Graph to show" });
    if (!choice) return;
    // A choice is kept only if the server can show it.
    await this.open(choice.options);
    Object.assign(this.options, choice.options);
  }
}

async function showInSource(server: Server): Promise<void> {
  const editor = vscode.window.activeTextEditor;
  if (!editor) return;
  const place = placeOf(editor.document, editor.selection.active);
  const location = await server.request<Location | null>("textDocument/definition", place);
  if (location) await showSource(location);
  else vscode.window.setStatusBarMessage("shardlens: no code of yours is behind this line", 5000);
}

function editorOf(uri: vscode.Uri): vscode.TextEditor | undefined {
  return vscode.window.visibleTextEditors.find(
    ({ document }) => document.uri.toString() === uri.toString(),
  );
}
