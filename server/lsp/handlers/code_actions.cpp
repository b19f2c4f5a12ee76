// Quick fixes, and the commands for clients that have no other way to them.

#include <algorithm>
#include <set>
#include <utility>

#include <nlohmann/json.hpp>

#include "server/lsp/handlers/diagnostics.h"
#include "server/lsp/routes.h"
#include "server/workspace/candidate_scripts.h"

namespace shardlens::lsp {
namespace {

constexpr std::string_view kQuickFix = "quickfix";
constexpr std::string_view kCommandAction = "source.shardlens";

/// LSP's `WorkspaceEdit`; null when the code that the fix would change is not what ran.
Json workspace_edit(const Session& session, const Provenance& provenance, const Fix& fix) {
  std::map<std::string, Json> by_file;
  for (const TextEdit& edit : fix.edits) {
    const std::optional<Place> place = session.sources.place(provenance, edit.location);
    if (!place || place->edited) return nullptr;
    by_file[place->path].push_back({{"range", place->range}, {"newText", edit.replacement}});
  }
  Json result;
  for (auto& [path, edits] : by_file) {
    const std::string uri = session.sources.uri_of(path);
    if (!session.client.versioned_edits) {
      result["changes"][uri] = std::move(edits);
      continue;
    }
    const OpenDocument* open = session.sources.document(path);
    const Json version = open != nullptr ? Json(open->version) : Json();
    result["documentChanges"].push_back(
        {{"textDocument", {{"uri", uri}, {"version", version}}}, {"edits", std::move(edits)}});
  }
  return result;
}

Json command_json(const std::string& title, std::string_view name, Json argument) {
  return {{"title", title}, {"command", name}, {"arguments", Json::array({std::move(argument)})}};
}

void add_fixes(const Session& session, const std::string& path, const PositionRange& range,
               Json& actions) {
  auto findings = placed_findings(session);
  std::set<Json> offered;
  for (const PlacedFinding& placed : findings[path]) {
    if (!placed.place.range.touches(range) || placed.place.edited) continue;
    for (const Fix& fix : placed.finding.diagnostic.fixes) {
      Json edit = workspace_edit(session, *placed.finding.provenance, fix);
      if (edit.is_null() || !offered.insert(edit).second) continue;
      actions.push_back({{"title", fix.title},
                         {"kind", kQuickFix},
                         {"diagnostics", Json::array({diagnostic_json(session, placed)})},
                         {"edit", std::move(edit)}});
    }
  }
}

void add_commands(const Session& session, const std::string& path, const PositionRange& range,
                  Json& actions) {
  const auto add = [&](const std::string& title, std::string_view name,
                       Json argument = Json::object()) {
    // The command is then about this file's target.
    argument["textDocument"]["uri"] = session.sources.uri_of(path);
    Json command = command_json("shardlens: " + title, name, std::move(argument));
    if (session.client.code_action_literals) {
      command = {{"title", command["title"]}, {"kind", kCommandAction}, {"command", command}};
    }
    actions.push_back(std::move(command));
  };

  const OpenDocument* open = session.sources.document(path);
  if (open == nullptr) return;
  if (session.targets.running(path) != nullptr) {
    Json here = {{"position", range.start}};
    add("show in the graph", "shardlens.openGraph", here);
    here["level"] = "local";
    add("show in the local graph", "shardlens.openGraph", here);
    add("validate", "shardlens.validate");
    add("show the estimate", "shardlens.openEstimate");
    add("compare with the last commit", "shardlens.compareWithCommit");
    add("capture again", "shardlens.capture");
    add("show the script's output", "shardlens.openOutput");
    add("choose the rank", "shardlens.selectRank");
    if (session.targets.known().size() > 1) add("choose the target", "shardlens.selectTarget");
  } else if (session.targets.is_script(path)) {
    add("capture again", "shardlens.capture");
  } else if (as_candidate_script(path, open->text->code())) {
    add("capture this script", "shardlens.addTarget", {{"uri", open->uri}});
  }
}

bool is_asked_for(const Json& params, std::string_view kind) {
  const Json only = params.value("context", Json::object()).value("only", Json());
  return only.empty() || std::any_of(only.begin(), only.end(), [&](const std::string& wanted) {
           return wanted.empty() || kind == wanted || kind.starts_with(wanted + ".");
         });
}

Json code_actions(Session& session, const Json& params) {
  const std::string path = session.path_in(params);
  const auto range = params.at("range").get<PositionRange>();
  Json actions = Json::array();
  if (is_asked_for(params, kQuickFix)) add_fixes(session, path, range, actions);
  if (!session.client.extensions && is_asked_for(params, kCommandAction)) {
    add_commands(session, path, range, actions);
  }
  return actions;
}

}  // namespace

void add_code_actions(Routes& routes) {
  routes.requests.emplace("textDocument/codeAction", code_actions);
}

}  // namespace shardlens::lsp
