// The estimate as a document, and the command line with which a client compares settings.

#include <algorithm>
#include <iterator>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/features/estimate_summary.h"
#include "server/lsp/routes.h"
#include "server/lsp/session.h"
#include "server/workspace/program.h"

namespace shardlens::lsp {
namespace {

std::string name_of_estimate() {
  return GeneratedDocuments::name_for("view", "estimate.shardlens");
}

void draw_estimate(Session& session) {
  const ActiveTarget* target = session.targets.active_current();
  if (target == nullptr) {
    return session.listings.set(name_of_estimate(), {{"# no target is captured"}});
  }
  const std::string& name = session.targets.current()->name;
  const Verdict* verdict = target->fullest_verdict();
  if (verdict == nullptr || !verdict->estimate) {
    const char* state = target->idle() ? "ran no whole step, so there is no estimate"
                                       : "is not captured on all its ranks yet";
    return session.listings.set(name_of_estimate(), {{fmt::format("# {} {}", name, state)}});
  }
  Listing lines = {{fmt::format("# a step of {}{}", name,
                                target->is_outdated(*verdict->provenance) ? " (stale)" : "")},
                   {}};
  std::ranges::move(list_estimate(*verdict->estimate), std::back_inserter(lines));
  session.listings.set(name_of_estimate(), std::move(lines), *verdict->provenance);
}

void open_estimate(Session& session, const Json& /*argument*/, Reply& reply) {
  draw_estimate(session);
  session.generated.show(name_of_estimate(), nullptr);
  reply.send({{"uri", session.generated.uri_of(name_of_estimate())}});
}

Json adopt_estimate(Session& session, const Json& params) {
  if (session.generated.name_of(params.at("uri")) == name_of_estimate()) draw_estimate(session);
  return nullptr;
}

/// Only of a target that is captured, and so of a folder that is trusted.
Json compare_command_line(Session& session, const Json& /*params*/) {
  const ActiveTarget& target = session.current_target();
  return {{"program", program_path().string()},
          {"args", {"compare", target.target().name, "--python", target.python().string()}},
          {"cwd", session.targets.current()->configuration_file.parent_path().string()}};
}

}  // namespace

void add_estimate(Routes& routes) {
  routes.requests.insert({{"shardlens/compareCommandLine", compare_command_line},
                          {"workspace/textDocumentContent", adopt_estimate}});
  routes.commands.emplace("shardlens.openEstimate", open_estimate);
  routes.publishers.emplace_back([](Session& session) {
    if (session.generated.text(name_of_estimate()) != nullptr) draw_estimate(session);
  });
}

}  // namespace shardlens::lsp
