// Finds the server and the user's interpreter.

import { existsSync } from "node:fs";
import { homedir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";

/** The part of the Python extension's API that is used here. */
interface PythonApi {
  environments: {
    getActiveEnvironmentPath(resource?: vscode.Uri): { path: string };
    resolveEnvironment(path: {
      path: string;
    }): Promise<{ executable: { uri?: vscode.Uri } } | undefined>;
    onDidChangeActiveEnvironmentPath: vscode.Event<unknown>;
  };
}

export function serverProgram(context: vscode.ExtensionContext): string {
  const bundled = context.asAbsolutePath("bin/shardlens");
  return pathSetting("path") ?? (existsSync(bundled) ? bundled : "shardlens");
}

/** Undefined leaves the choice to the server. */
export async function interpreter(): Promise<string | undefined> {
  const configured = pathSetting("python");
  if (configured) return configured;
  const environments = (await pythonApi())?.environments;
  if (!environments) return undefined;
  const active = environments.getActiveEnvironmentPath(workspaceFolder()?.uri);
  return (await environments.resolveEnvironment(active))?.executable.uri?.fsPath;
}

/** The Python extension may come later: it is installed, or the workspace's trust enables it. */
export function onInterpreterChange(listener: () => unknown): vscode.Disposable {
  let subscription: vscode.Disposable | undefined;
  const subscribe = async () => {
    const environments = (await pythonApi())?.environments;
    if (subscription || !environments) return;
    subscription = environments.onDidChangeActiveEnvironmentPath(listener);
    listener();
  };
  void subscribe();
  return vscode.Disposable.from(vscode.extensions.onDidChange(subscribe), {
    dispose: () => void subscription?.dispose(),
  });
}

async function pythonApi(): Promise<PythonApi | undefined> {
  try {
    return await vscode.extensions.getExtension<PythonApi>("ms-python.python")?.activate();
  } catch {
    // VS Code has told the user; the server can still find an interpreter.
    return undefined;
  }
}

function workspaceFolder(): vscode.WorkspaceFolder | undefined {
  const active = vscode.window.activeTextEditor?.document.uri;
  const folder = active && vscode.workspace.getWorkspaceFolder(active);
  return folder ?? vscode.workspace.workspaceFolders?.[0];
}

/** A bare name is left for `PATH`; a relative path starts at the workspace folder. */
function pathSetting(key: string): string | undefined {
  const folder = vscode.workspace.workspaceFolders?.[0]?.uri.fsPath ?? homedir();
  const value = vscode.workspace
    .getConfiguration("shardlens")
    .get<string>(key, "")
    .replace("${workspaceFolder}", () => folder)
    .replace(/^~(?=\/)/, homedir);
  if (!value) return undefined;
  return value.includes("/") ? path.resolve(folder, value) : value;
}
