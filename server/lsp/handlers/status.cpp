// `shardlens/status`, and the progress bars of captures.

#include <map>
#include <memory>
#include <set>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/lsp/routes.h"
#include "server/lsp/session.h"
#include "server/lsp/work_progress.h"

namespace shardlens::lsp {
namespace {

struct State {
  std::string_view name;
  std::string message;
};

std::string activity_of(const ActiveTarget& target) {
  return target.progress().message.empty() ? "starting" : target.progress().message;
}

State state_of(const ActiveTarget& target) {
  if (target.is_validating()) return {"validating", activity_of(target)};
  if (!target.idle()) return {"capturing", activity_of(target)};
  if (!target.syntax_error().empty()) return {"stale", target.syntax_error()};
  if (target.is_outdated()) return {"stale", "the code has changed since it ran"};
  const Verdict* verdict = target.newest_verdict();
  if (verdict != nullptr && !verdict->trouble.empty()) return {"failed", verdict->trouble};
  if (verdict == nullptr || !verdict->finished) return {"stale", "the capture was cancelled"};
  return {"current", "up to date"};
}

State state_of(const Session& session) {
  for (const Project& project : session.projects.all()) {
    if (project.failure) return {"failed", project.failure->message};
  }
  const KnownTarget* known = session.targets.current();
  if (known == nullptr) return {"unconfigured", "no target is configured"};
  if (!known->trusted) return {"untrusted", "nothing runs until the folder is trusted"};
  if (known->failure) return {"failed", known->failure->message};
  return state_of(session.current_target());
}

Json status(Session& session, const Json& /*params*/) {
  const State state = state_of(session);
  Json json = {{"state", state.name},     {"message", state.message},
               {"target", nullptr},       {"rank", 0},
               {"ranks", Json::array()},  {"targets", Json::array()},
               {"files", Json::array()},  {"place", ""},
               {"places", Json::array()}, {"axes", Json::array()}};
  if (const KnownTarget* known = session.targets.current()) json["target"] = known->name;
  if (const ActiveTarget* target = session.targets.active_current()) {
    json["rank"] = target->rank();
    json["place"] = target->ranks().describe(target->rank());
    for (const auto& [rank, trace] : target->capture().ranks) {
      json["ranks"].push_back(rank);
      json["places"].push_back(target->ranks().describe(rank));
    }
    for (const RankAxis& axis : target->ranks().axes) {
      json["axes"].push_back({{"name", axis.name}, {"size", axis.size}});
    }
  }
  for (const KnownTarget& known : session.targets.known()) {
    const Target& target = known.configured.target;
    const Json script =
        target.script.empty() ? Json() : Json(session.sources.uri_of(target.script));
    json["targets"].push_back({{"name", known.name},
                               {"script", script},
                               {"worldSize", target.world_size},
                               {"args", target.args}});
  }
  std::set<std::string> files;
  for (const ActiveTarget* target : session.targets.active()) files.merge(target->files());
  for (const std::string& path : files) json["files"].push_back(session.sources.uri_of(path));
  return json;
}

/// A bar for each target that is being captured.
class CaptureProgress {
 public:
  void operator()(Session& session) {
    if (!session.client.progress) return;
    std::map<std::string, std::shared_ptr<WorkProgress>> bars;
    for (const ActiveTarget* target : session.targets.active()) {
      if (target->idle() || target->is_validating()) continue;
      std::shared_ptr<WorkProgress>& bar = bars[target->key()] = bars_[target->key()];
      if (!bar) {
        bar = std::make_shared<WorkProgress>(
            session.connection, fmt::format("shardlens/capture/{}", ++started_),
            WorkProgress::Options{.title = fmt::format("Capturing {}", target->target().name)});
      }
      const Progress& progress = target->progress();
      if (progress.message.empty()) continue;
      bar->report(progress.message, 100 * progress.done / std::max(progress.total, 1));
    }
    bars_ = std::move(bars);
  }

 private:
  std::map<std::string, std::shared_ptr<WorkProgress>> bars_;
  int started_ = 0;
};

}  // namespace

void add_status(Routes& routes) {
  routes.requests.emplace("shardlens/status", status);
  routes.publishers.emplace_back(CaptureProgress());
  routes.publishers.emplace_back([sent = Json()](Session& session) mutable {
    if (!session.client.extensions) return;
    const Json now = status(session, nullptr);
    if (std::exchange(sent, now) != now) session.connection.notify("shardlens/status", now);
  });
}

}  // namespace shardlens::lsp
