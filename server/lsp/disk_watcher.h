#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "server/lsp/loops.h"

namespace shardlens::lsp {

/// Notices changes on disk by looking, in the background. That also works where the client watches
/// no files, and on network file systems, which send no events. Use it on the main loop.
class DiskWatcher {
 public:
  DiskWatcher(Loops& loops, std::function<void(const std::string& path)> on_change)
      : on_change_(std::move(on_change)), looking_(loops) {}

  /// Reports those of `paths` that were changed, created or deleted since it last saw them. One
  /// that is new to it counts as changed if it was written after `unchanged_until`.
  void look_at(std::set<std::string> paths, std::filesystem::file_time_type unchanged_until);
  /// The change of `path` is already known.
  void note(const std::string& path);

 private:
  struct Stamp {
    std::filesystem::file_time_type written;
    std::uintmax_t size = 0;

    bool operator==(const Stamp&) const = default;
  };
  static Stamp stamp_of(const std::string& path);

  std::function<void(const std::string&)> on_change_;
  std::map<std::string, Stamp> stamps_;
  LatestJob looking_;
};

}  // namespace shardlens::lsp
