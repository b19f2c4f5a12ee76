#include "server/lsp/session.h"

#include <utility>

#include <nlohmann/json.hpp>

namespace shardlens::lsp {

Session::Session(Loops& loops, Connection::Writer writer,
                 const CaptureService::Factory& make_captures, std::function<void()> on_change)
    : loops(loops),
      connection(std::move(writer)),
      captures(make_captures(capture_callbacks())),
      projects(connection, settings, sources),
      targets(projects, settings, {loops, *captures, sources, [this] { changed(); }}),
      generated(connection, client),
      listings(generated),
      disk(loops, [this](const std::string& path) { file_changed(path); }),
      on_change_(std::move(on_change)) {}

Scheduler::Callbacks Session::capture_callbacks() {
  return {
      .on_update =
          [this](CaptureUpdate update) {
            const std::string key = update.key;
            loops.main.post([this, key, capture = update.capture] {
              const auto found = side_captures.find(key);
              if (found != side_captures.end()) found->second(capture);
            });
            with_target(key, [update = std::move(update)](ActiveTarget& target) mutable {
              target.on_update(std::move(update));
            });
          },
      .on_progress =
          [this](const std::string& key, const Progress& progress) {
            with_target(key, [progress](ActiveTarget& target) { target.on_progress(progress); });
          },
      .on_busy =
          [this](const std::string& key, bool busy) {
            with_target(key, [busy](ActiveTarget& target) { target.on_busy(busy); });
          },
      .on_data_changed =
          [this](const std::string& key) { with_target(key, &ActiveTarget::outdate_results); },
  };
}

void Session::with_target(const std::string& key, std::function<void(ActiveTarget&)> action) {
  loops.main.post([this, key, action = std::move(action)] {
    if (ActiveTarget* target = targets.with_key(key)) {
      action(*target);
      changed();
    }
  });
}

void Session::changed() {
  if (std::exchange(change_posted_, true)) return;
  loops.main.post([this] {
    change_posted_ = false;
    on_change_();
  });
}

void Session::reload() {
  projects.reload();
  targets.reconcile();
}

void Session::file_changed(const std::string& path) {
  if (projects.configuration_files().contains(path)) reload();
  sources.changed_on_disk(path);
  captures->file_changed(path);
  changed();
}

void Session::look_at_disk() {
  std::set<std::string> paths = projects.configuration_files();
  for (const ActiveTarget* target : targets.active()) {
    paths.merge(target->files());
    paths.insert(target->data_files().begin(), target->data_files().end());
  }
  disk.look_at(std::move(paths), started_);
}

ActiveTarget& Session::current_target() const {
  if (ActiveTarget* target = targets.active_current()) return *target;
  const KnownTarget* known = targets.current();
  std::string reason = "no target is configured: run `shardlens init`, or capture a script";
  if (known != nullptr) {
    reason =
        known->failure ? known->failure->message : "the folder is not trusted, so nothing runs";
  }
  throw RpcError(RpcCode::kRequestFailed, reason);
}

std::string Session::path_in(const Json& params) const {
  return sources.path_of(params.at("textDocument").at("uri").get<std::string>()).value_or("");
}

Json Session::location_json(const std::optional<Place>& place) const {
  if (!place) return nullptr;
  return {{"uri", sources.uri_of(place->path)}, {"range", place->range}};
}

}  // namespace shardlens::lsp
