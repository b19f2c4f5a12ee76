#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "server/lsp/client.h"
#include "server/lsp/connection.h"
#include "server/lsp/disk_watcher.h"
#include "server/lsp/generated_documents.h"
#include "server/lsp/listings.h"
#include "server/lsp/targets.h"

namespace shardlens::lsp {

/// The state that the handlers share. It belongs to the main loop, and both loops must have stopped
/// when it is destroyed.
class Session {
 public:
  /// `on_change` is called once after any number of changes in a row.
  Session(Loops& loops, Connection::Writer writer, const CaptureService::Factory& make_captures,
          std::function<void()> on_change);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  /// Something that the client shows may have changed.
  void changed();
  /// Reads the configurations again, and captures what they and the open files ask for.
  void reload();
  void file_changed(const std::string& path);
  /// Looks for changes of the configurations, and of all files that the targets read.
  void look_at_disk();

  /// Throws RpcError with the reason when no target is captured.
  [[nodiscard]] ActiveTarget& current_target() const;
  /// The path of `params.textDocument`; empty when it is no local file.
  [[nodiscard]] std::string path_in(const Json& params) const;
  /// LSP's `Location`, or null.
  [[nodiscard]] Json location_json(const std::optional<Place>& place) const;

  Loops& loops;
  Connection connection;
  ClientCapabilities client;
  ClientSettings settings;
  Sources sources;
  std::unique_ptr<CaptureService> captures;
  Projects projects;
  Targets targets;
  GeneratedDocuments generated;
  Listings listings;
  /// Who gets the updates of captures that are no target's, by their keys.
  std::map<std::string, std::function<void(Capture)>> side_captures;
  DiskWatcher disk;

 private:
  Scheduler::Callbacks capture_callbacks();
  void with_target(const std::string& key, std::function<void(ActiveTarget&)> action);

  std::function<void()> on_change_;
  bool change_posted_ = false;
  std::filesystem::file_time_type started_ = std::filesystem::file_time_type::clock::now();
};

}  // namespace shardlens::lsp
