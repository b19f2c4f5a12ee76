#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/trace/trace.h"

namespace shardlens::cli {

/// A place in the source, named so that moving lines changes nothing.
struct Site {
  std::string file;  ///< Relative to the project's folder.
  std::string code;  ///< The start of the expression, on one line.

  auto operator<=>(const Site&) const = default;
};

/// What tells collectives apart in a baseline.
struct CollectiveKey {
  Phase phase = Phase::kForward;
  std::string axis;
  int group_size = 1;
  CollectiveKind kind = CollectiveKind::kBarrier;
  Site site;
  std::string module;
  std::int64_t bytes = 0;  ///< The full size of one call.

  auto operator<=>(const CollectiveKey&) const = default;
};

/// What rank 0 of one target did, set-up aside.
struct TargetBaseline {
  int steps = 1;
  std::int64_t peak_memory = 0;
  std::map<CollectiveKey, std::int64_t> collectives;  ///< Calls of each.
  std::map<Site, std::int64_t> graph_breaks;          ///< Findings at each.

  bool operator==(const TargetBaseline&) const = default;
};

/// By a target's name and world size.
using Baseline = std::map<std::pair<std::string, int>, TargetBaseline>;

/// JSON with an entry on each line, sorted, so that changes read well in a diff.
std::string render_baseline(const Baseline& baseline);

/// Throws SetupError, which names `file`, when the text is damaged or of a newer version.
Baseline parse_baseline(std::string_view text, const std::filesystem::path& file);

}  // namespace shardlens::cli
