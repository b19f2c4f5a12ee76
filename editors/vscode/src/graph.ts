// The graph beside the source, and the way from an expression to its nodes.

import * as vscode from "vscode";

import { placeOf } from "./client";
import { command, showGenerated, toRange } from "./command";
import type { Graph, GraphOptions, Place } from "./protocol";
import type { Server } from "./server";

/** For each option its values, the default first, each with a label and a description. */
const VIEWS = {
  level: {
    dtensor: ["DTensor level", "ops as written"],
    local: ["Local level", "one rank's ops and collectives"],
  },
  part: {
    joint: ["Joint", "forward and backward"],
    forward: ["Forward", "that part alone"],
    backward: ["Backward", "that part alone"],
  },
  pass: {
    none: ["No pass", "as captured"],
    bucket: ["Bucket pass", "merge collectives"],
    prefetch: ["Prefetch pass", "start collectives early"],
  },
  source: {
    recorded: ["Recorded", "from the eager run"],
    exported: ["Exported", "traced by Dynamo and AOTAutograd"],
  },
};

export function registerGraph(server: Server): vscode.Disposable[] {
  const graphs = new Graphs(server);
  return [
    graphs.highlight,
    server.onDocumentChange((uri) => {
      const editor = visibleGraph();
      if (editor?.document.uri.path === uri.path) editor.setDecorations(graphs.highlight, []);
    }),
    command("openGraph", (params?: GraphOptions & Partial<Place>) =>
      graphs.open(params?.textDocument ? params : { part: "joint", ...params }),
    ),
    command("selectGraph", () => graphs.select()),
    command("showInGraph", () => graphs.showCursor()),
  ];
}

class Graphs {
  readonly highlight = vscode.window.createTextEditorDecorationType({
    isWholeLine: true,
    backgroundColor: new vscode.ThemeColor("editor.selectionHighlightBackground"),
    overviewRulerColor: new vscode.ThemeColor("editorOverviewRuler.findMatchForeground"),
    overviewRulerLane: vscode.OverviewRulerLane.Center,
  });
  private lastUri: string | undefined;

  constructor(private readonly server: Server) {}

  /** With a place, marks its nodes and goes to the first; asked again, goes to the next phase's. */
  async open(params: GraphOptions & Partial<Place>): Promise<Graph> {
    const graph = await vscode.window.withProgress(
      { location: vscode.ProgressLocation.Window, title: "shardlens: preparing the graph" },
      () => this.server.request<Graph>("shardlens/graph", { ...params, from: this.inView() }),
    );
    this.lastUri = graph.uri;
    const start = graph.selection?.start;
    const editor = await showGenerated(
      vscode.Uri.parse(graph.uri),
      start && toRange({ start, end: start }),
    );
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
    // A graph's name has a word for each option that is not the default.
    const words = this.inView()?.textDocument.uri.split(/[./]/) ?? [];
    const items = Object.entries(VIEWS).flatMap(([option, values]) => {
      const names = Object.keys(values);
      const current = names.find((name) => words.includes(name)) ?? names[0];
      return [
        { label: option, kind: vscode.QuickPickItemKind.Separator, options: {} },
        ...Object.entries<string[]>(values).map(([name, [label = "", description]]) => ({
          label,
          description,
          iconPath: new vscode.ThemeIcon(name === current ? "check" : "blank"),
          options: { [option]: name },
        })),
      ];
    });
    const choice = await vscode.window.showQuickPick(items, { title: "Graph to show" });
    if (choice) await this.open(choice.options);
  }

  /** The graph whose options the next one keeps: the one in sight, else the last one. */
  private inView() {
    const editor = visibleGraph();
    if (editor) return placeOf(editor.document, editor.selection.active);
    return this.lastUri ? { textDocument: { uri: this.lastUri } } : undefined;
  }
}

function visibleGraph(): vscode.TextEditor | undefined {
  return [vscode.window.activeTextEditor, ...vscode.window.visibleTextEditors].find(
    (editor) =>
      editor?.document.uri.scheme === "shardlens" && editor.document.uri.path.startsWith("/graph/"),
  );
}
