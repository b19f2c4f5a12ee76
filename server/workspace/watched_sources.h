#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/trace/capture.h"
#include "server/workspace/inputs.h"

namespace shardlens {

/// The source files that a capture depends on, with the text that it runs, so as to tell the edits
/// that outdate it from those that do not.
class WatchedSources {
 public:
  WatchedSources() = default;
  /// For a capture that starts now, and is expected to read `paths`.
  WatchedSources(const std::set<std::string>& paths, Buffers buffers);

  /// Also watches the files that the capture has run so far, and returns the new ones.
  std::vector<std::string> learn(const Capture& capture);

  [[nodiscard]] const std::set<std::string>& paths() const { return paths_; }
  /// Whether a watched file, as it is with `buffers`, has other tokens than the capture runs.
  [[nodiscard]] bool has_changed(const std::string& path, const Buffers& buffers);

 private:
  std::set<std::string> paths_;
  Buffers texts_;  ///< Null for a file that did not exist.
  std::map<std::string, std::uint64_t> fingerprints_;
};

/// The source files of all of a capture's traces.
[[nodiscard]] std::map<std::string, const SourceFile*> files_of(const Capture& capture);

}  // namespace shardlens
