#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "server/features/estimate_notes.h"
#include "server/lsp/handlers/refresh.h"
#include "server/lsp/routes.h"
#include "server/workspace/candidate_scripts.h"

namespace shardlens::lsp {
namespace {

Json lens(const PositionRange& range, const std::string& title, std::string_view command,
          const Json& argument) {
  return {{"range", range},
          {"command",
           {{"title", title}, {"command", command}, {"arguments", Json::array({argument})}}}};
}

/// Each names all options, so that it opens the same graph whichever is in view.
Json graph_lens(const std::string& uri, const Position& at, const std::string& title,
                const Json& options = Json::object()) {
  Json argument = {{"textDocument", {{"uri", uri}}},
                   {"position", at},
                   {"level", "dtensor"},
                   {"part", "joint"},
                   {"pass", "none"},
                   {"source", "recorded"}};
  argument.update(options);
  // A lens belongs to one line.
  return lens({at, at}, title, "shardlens.openGraph", argument);
}

void add_module_lenses(const Session& session, const ActiveTarget& target, const std::string& path,
                       Json& lenses) {
  const TraceView* view = target.views().fullest();
  if (view == nullptr || !view->costs.contains(path)) return;
  const char* mark = target.is_outdated(view->provenance) ? " (stale)" : "";
  const std::string uri = session.sources.uri_of(path);
  const std::vector<ModuleCost>& costs = view->costs.at(path);
  const auto outermost = std::ranges::min_element(costs, {}, [](const ModuleCost& cost) {
    return cost.path.empty() ? -1 : std::ranges::count(cost.path, '.');
  });
  for (const ModuleCost& cost : costs) {
    const std::optional<Place> place = session.sources.place(view->provenance, cost.location);
    if (!place) continue;
    const Position at = place->range.start;
    lenses.push_back(graph_lens(uri, at, "Open joint graph"));
    if (&cost == &*outermost) {
      lenses.push_back(graph_lens(uri, at, "exported", {{"source", "exported"}}));
      for (const std::string part : {"forward", "backward"}) {
        lenses.push_back(
            graph_lens(uri, at, "its " + part, {{"source", "exported"}, {"part", part}}));
      }
    }
    for (const auto& [title, detail] : cost_lenses(cost, target.rank())) {
      lenses.push_back(graph_lens(uri, at, title + mark, {{"level", "local"}}));
      lenses.back()["data"] = {{"tooltip", detail}};
    }
  }
}

void add_hang_lenses(const Session& session, const ActiveTarget& target, const std::string& path,
                     Json& lenses) {
  for (const Finding& finding : target.findings().shown()) {
    if (finding.diagnostic.lanes.empty() || finding.diagnostic.location.file != path) continue;
    const auto place = session.sources.place(*finding.provenance, finding.diagnostic.location);
    if (!place) continue;
    lenses.push_back(lens({place->range.start, place->range.start}, "Show where each rank stands",
                          "shardlens.openHang",
                          {{"textDocument", {{"uri", session.sources.uri_of(path)}}}}));
  }
}

/// The keyword `class` around a method; the method itself if there is none.
Location class_around(const Provenance& provenance, const Location& method) {
  const RanFile* ran = provenance.file(method.file);
  syntax::Node node = ran != nullptr ? ran->document.root().covering(method.range) : syntax::Node();
  while (node && node.kind() != "class_definition") node = node.parent();
  return node ? Location{method.file, node.children().front().range()} : method;
}

/// They stand above the class, since the line above `forward` is full.
void add_estimate_lenses(const Session& session, const ActiveTarget& target,
                         const std::string& path, Json& lenses) {
  const Verdict* verdict = target.fullest_verdict();
  if (verdict == nullptr || !verdict->estimate) return;
  const Provenance& provenance = *verdict->provenance;
  const char* mark = target.is_outdated(provenance) ? " (stale)" : "";
  for (const EstimateLens& each : estimate_lenses(*verdict->estimate, target.rank(), path)) {
    const auto place = session.sources.place(provenance, class_around(provenance, each.location));
    if (!place) continue;
    lenses.push_back(lens({place->range.start, place->range.start}, each.title + mark,
                          "shardlens.openEstimate",
                          {{"textDocument", {{"uri", session.sources.uri_of(path)}}}}));
    lenses.back()["data"] = {{"tooltip", each.detail}};
  }
}

Json code_lenses(Session& session, const Json& params) {
  const std::string path = session.path_in(params);
  const OpenDocument* open = session.sources.document(path);
  Json lenses = Json::array();
  if (const ActiveTarget* target = session.targets.running(path)) {
    add_module_lenses(session, *target, path, lenses);
    add_estimate_lenses(session, *target, path, lenses);
    add_hang_lenses(session, *target, path, lenses);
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
