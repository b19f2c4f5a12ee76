#include "server/lsp/initialize.h"

#include <nlohmann/json.hpp>

#include "protocol/uri.h"
#include "server/lsp/handlers/graph_features.h"
#include "server/lsp/session.h"
#include "server/workspace/files.h"

namespace shardlens::lsp {
namespace {

constexpr int kIncrementalSync = 2;

void add_folders(Session& session, const Json& params) {
  const Json folders = params.value("workspaceFolders", Json());
  for (const Json& folder : folders) add_workspace_folder(session, folder.at("uri"));
  if (!folders.empty()) return;
  if (const Json uri = params.value("rootUri", Json()); uri.is_string()) {
    add_workspace_folder(session, uri);
  } else if (const Json path = params.value("rootPath", Json()); path.is_string()) {
    add_workspace_folder(session, uri_of_path(path.get<std::string>()));
  }
}

Json server_capabilities(const Session& session, const Routes& routes) {
  Json commands = Json::array();
  for (const auto& [name, handler] : routes.commands) commands.push_back(name);
  Json capabilities = {
      {"positionEncoding", session.client.encoding},
      {"textDocumentSync", {{"openClose", true}, {"change", kIncrementalSync}, {"save", true}}},
      {"hoverProvider", true},
      {"inlayHintProvider", true},
      {"codeActionProvider", true},
      {"codeLensProvider", Json::object()},
      {"executeCommandProvider", {{"commands", commands}, {"workDoneProgress", true}}},
      {"workspace", {{"workspaceFolders", {{"supported", true}, {"changeNotifications", true}}}}},
  };
  capabilities.update(graph_capabilities());
  if (session.client.code_action_literals) {
    capabilities["codeActionProvider"] = {
        {"codeActionKinds", Json::array({"quickfix", "source.shardlens"})}};
  }
  if (session.client.only_pulls_diagnostics) {
    capabilities["diagnosticProvider"] = {{"identifier", "shardlens"},
                                          {"interFileDependencies", true},
                                          {"workspaceDiagnostics", false}};
  }
  if (session.client.virtual_documents) {
    capabilities["workspace"]["textDocumentContent"]["schemes"] = Json::array({"shardlens"});
  }
  return capabilities;
}

}  // namespace

Json initialize(Session& session, const Routes& routes, const Json& params) {
  session.client = read_capabilities(params.value("capabilities", Json::object()));
  session.sources.encoding = session.client.encoding;
  const Json options = params.value("initializationOptions", Json());
  session.settings = with_changes({}, options);
  session.settings.trusted = options.contains("trusted") && options["trusted"] == true;
  add_folders(session, params);
  return {{"capabilities", server_capabilities(session, routes)},
          {"serverInfo", {{"name", "shardlens"}, {"version", SHARDLENS_VERSION}}}};
}

void register_watchers(Session& session) {
  if (!session.client.watches_files) return;
  Json registration = {{"id", "files"}, {"method", "workspace/didChangeWatchedFiles"}};
  for (const char* pattern : {"**/*.py", "**/shardlens.toml", "**/pyproject.toml"}) {
    registration["registerOptions"]["watchers"].push_back({{"globPattern", pattern}});
  }
  session.connection.request("client/registerCapability",
                             {{"registrations", Json::array({registration})}});
}

void add_workspace_folder(Session& session, const std::string& uri) {
  const std::optional<std::string> path = path_of_uri(uri);
  if (!path) return;
  session.sources.add_folder_spelling(*path);
  session.projects.add_folder(resolved(*path));
}

}  // namespace shardlens::lsp
