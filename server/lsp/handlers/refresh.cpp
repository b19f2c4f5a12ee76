#include "server/lsp/handlers/refresh.h"

#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace shardlens::lsp {
namespace {

std::string state_of_results(const Session& session) {
  std::string state;
  for (const ActiveTarget* target : session.targets.active()) {
    const TraceView* view = target->views().fullest();
    if (view == nullptr) continue;
    state += fmt::format("{} {} {} {};", target->key(), target->revision(),
                         target->is_outdated(view->provenance), session.settings.inlay_hints);
  }
  return state;
}

}  // namespace

std::function<void(Session&)> refresher(std::string method, bool ClientCapabilities::* capability) {
  return [method = std::move(method), capability, sent = std::string()](Session& session) mutable {
    if (!(session.client.*capability)) return;
    const std::string state = state_of_results(session);
    if (std::exchange(sent, state) != state) session.connection.request(method, nullptr);
  };
}

}  // namespace shardlens::lsp
