#include <utility>

#include <nlohmann/json.hpp>

#include "server/features/estimate_notes.h"
#include "server/lsp/handlers/refresh.h"
#include "server/lsp/routes.h"
#include "server/workspace/new_target.h"

namespace shardlens::lsp {
namespace {

Json lens(const PositionRange& range, const std::string& title, std::string_view command,
          const Json& argument) {
  return {{"range", range},
          {"command",
           {{"title", title}, {"command", command}, {"arguments", Json::array({argument})}}}};
}

void add_module_lenses(const Session& session, const ActiveTarget& target, const std::string& path,
                       Json& lenses) {
  const Verdict* verdict = target.fullest_verdict();
  if (verdict == nullptr || !verdict->costs.contains(path)) return;
  const char* mark = target.is_outdated(*verdict->provenance) ? " (stale)" : "";
  for (const ModuleCost& cost : verdict->costs.at(path)) {
    const std::optional<Place> place = session.sources.place(*verdict->provenance, cost.location);
    if (!place) continue;
    // A lens belongs to one line.
    const PositionRange range{place->range.start, place->range.start};
    Json graph = {{"textDocument", {{"uri", session.sources.uri_of(path)}}},
                  {"position", range.start}};
    lenses.push_back(lens(range, "Open joint graph", "shardlens.openGraph", graph));
    graph["level"] = "local";
    for (const std::string& title : lens_titles(cost)) {
      lenses.push_back(lens(range, title + mark, "shardlens.openGraph", graph));
    }
  }
}

void add_estimate_lenses(const Session& session, const ActiveTarget& target,
                         const std::string& path, Json& lenses) {
  const Verdict* verdict = target.fullest_verdict();
  if (verdict == nullptr || !verdict->estimate) return;
  const char* mark = target.is_outdated(*verdict->provenance) ? " (stale)" : "";
  for (const auto& [location, title] : estimate_lenses(*verdict->estimate, target.rank(), path)) {
    const std::optional<Place> place = session.sources.place(*verdict->provenance, location);
    if (!place) continue;
    const Position at = place->range.start;
    lenses.push_back(lens({at, at}, title + mark, "shardlens.openGraph",
                          {{"textDocument", {{"uri", session.sources.uri_of(path)}}},
                           {"position", at},
                           {"level", "local"}}));
  }
}

Json code_lenses(Session& session, const Json& params) {
  const std::string path = session.path_in(params);
  const OpenDocument* open = session.sources.document(path);
  Json lenses = Json::array();
  if (const ActiveTarget* target = session.targets.running(path)) {
    add_module_lenses(session, *target, path, lenses);
    add_estimate_lenses(session, *target, path, lenses);
  } else if (!session.client.extensions && open != nullptr && !session.targets.is_script(path) &&
             as_candidate_script(path, open->text->code())) {
    lenses.push_back(
        lens({}, "shardlens: capture this script", "shardlens.addTarget", {{"uri", open->uri}}));
  }
  return lenses;
}

}  // namespace

void add_code_lenses(Routes& routes) {
  routes.requests.emplace("textDocument/codeLens", code_lenses);
  routes.publishers.push_back(
      refresher("workspace/codeLens/refresh", &ClientCapabilities::refreshes_lenses));
}

}  // namespace shardlens::lsp
