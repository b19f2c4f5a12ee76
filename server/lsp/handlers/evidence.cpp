// The places that a finding rests on, and the picture of a hang.

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/features/hang_picture.h"
#include "server/lsp/handlers/diagnostics.h"
#include "server/lsp/routes.h"

namespace shardlens::lsp {
namespace {

/// The finding at the cursor, else the nearest one of the file; of several, the worst.
Json evidence(Session& session, const Json& params) {
  const auto position = params.at("position").get<Position>();
  auto findings = placed_findings(session);
  const std::vector<PlacedFinding>& in_file = findings[session.path_in(params)];
  const auto placed = std::ranges::min_element(in_file, {}, [&](const PlacedFinding& each) {
    const PositionRange& range = each.place.range;
    return std::tuple(
        !range.touches({position, position}),
        std::max({range.start.line - position.line, position.line - range.end.line, 0}),
        each.finding.diagnostic.severity);
  });
  if (placed == in_file.end()) return nullptr;
  const Diagnostic& diagnostic = placed->finding.diagnostic;
  Json steps = Json::array();
  steps.push_back({{"location", session.location_json(placed->place)},
                   {"message", diagnostic.label.empty() ? diagnostic.message : diagnostic.label}});
  for (const RelatedLocation& related : diagnostic.related) {
    if (const auto place = session.sources.place(*placed->finding.provenance, related.location)) {
      steps.push_back({{"location", session.location_json(place)}, {"message", related.message}});
    }
  }
  return {{"rule", diagnostic.rule}, {"message", diagnostic.message}, {"steps", std::move(steps)}};
}

std::string name_of_hang() { return GeneratedDocuments::name_for("view", "hang.shardlens"); }

std::vector<const Finding*> hangs_of(const ActiveTarget& target) {
  std::vector<const Finding*> hangs;
  for (const Finding& finding : target.findings().shown()) {
    if (!finding.diagnostic.lanes.empty() &&
        (hangs.empty() || finding.provenance == hangs[0]->provenance)) {
      hangs.push_back(&finding);
    }
  }
  return hangs;
}

void draw_hangs(Session& session) {
  const ActiveTarget* target = session.targets.active_current();
  if (target == nullptr) return session.listings.set(name_of_hang(), {{"# no target is captured"}});
  const std::string& name = session.targets.current()->name;
  const std::vector<const Finding*> hangs = hangs_of(*target);
  if (hangs.empty()) {
    const Verdict* verdict = target->newest_verdict();
    const bool known =
        target->settled() && verdict != nullptr && verdict->finished && !target->is_outdated();
    const char* state = !known                     ? "is not captured yet"
                        : verdict->trouble.empty() ? "has no hang to draw"
                                                   : "failed, with no hang to draw";
    return session.listings.set(name_of_hang(), {{fmt::format("# {} {}", name, state)}});
  }
  const Provenance& provenance = *hangs.front()->provenance;
  Listing lines = {{fmt::format("# where the ranks of {} stand{}", name,
                                target->is_outdated(provenance) ? " (stale)" : "")}};
  for (const Finding* hang : hangs) {
    std::ranges::move(draw_hang(hang->diagnostic, target->ranks()), std::back_inserter(lines));
    lines.emplace_back();
  }
  lines.pop_back();
  session.listings.set(name_of_hang(), std::move(lines), provenance);
}

void open_hang(Session& session, const Json& /*argument*/, Reply& reply) {
  if (hangs_of(session.current_target()).empty()) {
    return reply.fail(fmt::format("`{}` has no hang to draw", session.targets.current()->name));
  }
  draw_hangs(session);
  session.generated.show(name_of_hang(), nullptr);
  reply.send({{"uri", session.generated.uri_of(name_of_hang())}});
}

Json adopt_hang(Session& session, const Json& params) {
  if (session.generated.name_of(params.at("uri")) == name_of_hang()) draw_hangs(session);
  return nullptr;
}

Json definition_in_listing(Session& session, const Json& params) {
  return session.location_json(session.listings.place(
      session.sources, session.generated.name_of(params.at("textDocument").at("uri")),
      params.at("position").get<Position>().line));
}

}  // namespace

void add_evidence(Routes& routes) {
  routes.requests.insert({{"shardlens/evidence", evidence},
                          {"textDocument/definition", definition_in_listing},
                          {"workspace/textDocumentContent", adopt_hang}});
  routes.commands.emplace("shardlens.openHang", open_hang);
  routes.publishers.emplace_back([](Session& session) {
    if (session.generated.text(name_of_hang()) != nullptr) draw_hangs(session);
  });
}

}  // namespace shardlens::lsp
