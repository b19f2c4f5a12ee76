import { execFile } from "node:child_process";
import { promisify } from "node:util";
import * as vscode from "vscode";
import { State } from "vscode-languageclient/node";

import { Client } from "./client";
import { interpreter, serverProgram } from "./environment";
import type { Status } from "./protocol";
import { inert, messageOf } from "./text";

/** The server's process, and its status, which is also known while it does not run. */
export class Server {
  readonly log = vscode.window.createOutputChannel("shardlens");
  status = statusWithoutServer("unconfigured", "starting");

  private readonly statusChanged = new vscode.EventEmitter<Status>();
  private readonly documentChanged = new vscode.EventEmitter<vscode.Uri>();
  private readonly started = new vscode.EventEmitter<void>();
  /** A new process runs, which knows nothing of the editors and documents in view. */
  readonly onStart = this.started.event;
  readonly onStatus = this.statusChanged.event;
  /** One of the server's documents has a new text. */
  readonly onDocumentChange = this.documentChanged.event;

  private client: Client | undefined;
  private starting = Promise.resolve();

  constructor(private readonly context: vscode.ExtensionContext) {}

  restart(): Promise<void> {
    this.starting = this.starting.then(async () => {
      await this.stop();
      await this.start();
    });
    return this.starting;
  }

  async stop(): Promise<void> {
    const client = this.client;
    this.client = undefined;
    await client?.dispose().catch((error: unknown) => {
      this.log.appendLine(messageOf(error));
    });
  }

  async request<Result>(
    method: string,
    params: object = {},
    token?: vscode.CancellationToken,
  ): Promise<Result> {
    await this.starting;
    const client = this.client;
    if (!client?.isRunning()) throw new Error(this.status.message);
    return token ? client.sendRequest(method, params, token) : client.sendRequest(method, params);
  }

  execute<Result>(command: string, argument: object = {}): Promise<Result> {
    return this.request("workspace/executeCommand", { command, arguments: [argument] });
  }

  /** Runs a command under a notification that shows its progress and can cancel it. */
  async executeWithProgress<Result>(title: string, command: string, argument: object) {
    const workDoneToken = `${command}/${Date.now()}`;
    const options = { title, location: vscode.ProgressLocation.Notification, cancellable: true };
    return vscode.window.withProgress(options, async (progress, token) => {
      const subscription = this.client?.onWorkDone(workDoneToken, progress);
      try {
        const params = { command, arguments: [argument], workDoneToken };
        return await this.request<Result>("workspace/executeCommand", params, token);
      } catch (error) {
        if (token.isCancellationRequested) return undefined;
        throw error;
      } finally {
        subscription?.dispose();
      }
    });
  }

  /** Does nothing while no server runs. */
  async notify(method: string, params: object): Promise<void> {
    await this.starting;
    if (this.client?.isRunning()) await this.client.sendNotification(method, params);
  }

  async sendSettings(): Promise<void> {
    await this.starting;
    if (!this.client?.isRunning()) return;
    await this.notify("workspace/didChangeConfiguration", {
      settings: { shardlens: await settings() },
    });
  }

  private async start(): Promise<void> {
    if (!vscode.workspace.isTrusted) {
      this.setStatus(statusWithoutServer("untrusted", "nothing runs in Restricted Mode"));
      return;
    }
    const program = serverProgram(this.context);
    try {
      // The language client answers a program that cannot run with a pile of notifications.
      this.log.append((await promisify(execFile)(program, ["--version"])).stdout);
      const client = new Client(program, { ...(await settings()), trusted: true }, this.log);
      this.listenTo(client);
      await client.start();
      this.client = client;
      this.started.fire();
      this.setStatus(await client.sendRequest<Status>("shardlens/status"));
    } catch (error) {
      const message = `cannot run the server (${messageOf(error).trim()}). Name one in the setting shardlens.path.`;
      void vscode.window.showErrorMessage(`shardlens: ${inert(message)}`);
      this.setStatus(statusWithoutServer("failed", message));
    }
  }

  private listenTo(client: Client): void {
    client.onNotification("shardlens/status", (status: Status) => {
      this.setStatus(status);
    });
    client.onRequest("workspace/textDocumentContent/refresh", ({ uri }: { uri: string }) => {
      this.documentChanged.fire(vscode.Uri.parse(uri));
      return null;
    });
    client.onDidChangeState(({ newState }) => {
      if (client !== this.client) return;
      if (newState === State.Stopped) {
        this.setStatus(statusWithoutServer("failed", "the server has stopped; restart it"));
      } else if (newState === State.Running) {
        // After a crash, the language client starts the server with the settings of its first start.
        void this.sendSettings();
        this.started.fire();
      }
    });
  }

  private setStatus(status: Status): void {
    this.status = status;
    void vscode.commands.executeCommand("setContext", "shardlens.hasTarget", !!status.target);
    this.statusChanged.fire(status);
  }
}

async function settings() {
  return {
    python: (await interpreter()) ?? null,
    inlayHints: vscode.workspace.getConfiguration("shardlens").get("inlayHints", true),
  };
}

function statusWithoutServer(state: Status["state"], message: string): Status {
  return {
    state,
    message,
    target: null,
    rank: 0,
    place: "",
    ranks: [],
    places: [],
    axes: [],
    targets: [],
    files: [],
  };
}
