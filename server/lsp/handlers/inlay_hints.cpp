#include <map>
#include <utility>

#include <nlohmann/json.hpp>

#include "server/lsp/handlers/refresh.h"
#include "server/lsp/routes.h"

namespace shardlens::lsp {
namespace {

constexpr int kTypeHint = 1;

Json hints_in_range(Session& session, const Json& params) {
  const std::string path = session.path_in(params);
  const auto range = params.at("range").get<PositionRange>();
  const ActiveTarget* target = session.targets.running(path);
  Json result = Json::array();
  if (target == nullptr || !session.settings.inlay_hints) return result;

  std::map<Position, std::string> labels;
  for (const auto& view : target->views().newest_first()) {
    const auto hints = view->hints.find(path);
    if (hints == view->hints.end()) continue;
    const bool stale = target->is_outdated(view->provenance) || view->trace->has_fact("restarted");
    for (const InlayHint& hint : hints->second) {
      const std::optional<Place> place =
          session.sources.place(view->provenance, {path, hint.range});
      if (!place || place->range.end < range.start || place->range.end > range.end) continue;
      if (!labels.contains(place->range.end)) labels[place->range.end] = render_label(hint, stale);
    }
  }
  for (auto& [position, label] : labels) {
    result.push_back({{"position", position},
                      {"label", std::move(label)},
                      {"kind", kTypeHint},
                      {"paddingLeft", true}});
  }
  return result;
}

}  // namespace

void add_inlay_hints(Routes& routes) {
  routes.requests.emplace("textDocument/inlayHint", hints_in_range);
  routes.publishers.push_back(
      refresher("workspace/inlayHint/refresh", &ClientCapabilities::refreshes_hints));
}

}  // namespace shardlens::lsp
