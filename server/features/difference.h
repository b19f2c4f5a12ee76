#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "protocol/line_index.h"
#include "server/analysis/cost.h"

namespace shardlens {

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

/// What one rank of a target did, set-up aside.
struct TargetBaseline {
  int steps = 1;
  std::int64_t peak_memory = 0;
  std::map<CollectiveKey, std::int64_t> collectives;  ///< Calls of each.
  std::map<Site, std::int64_t> graph_breaks;          ///< Findings at each.
  /// It was written as version 1, and so counts what `summarize_first_iteration` does.
  bool of_first_iteration = false;

  bool operator==(const TargetBaseline&) const = default;
};

/// Calls that the baseline does not account for.
struct Increase {
  CollectiveKey key;
  std::int64_t count = 0;
  std::optional<std::int64_t> bytes_before;  ///< Set when the baseline has them, but smaller.
};

struct AxisChange {
  Traffic before;
  Traffic now;

  /// More bytes are moved, or as many in more calls. A collective traded for a cheaper one is not.
  [[nodiscard]] bool is_worse() const {
    return now.moved > before.moved || (now.moved == before.moved && now.count > before.count);
  }
};

struct Difference {
  std::map<std::string, AxisChange> axes;
  std::vector<Increase> increases;
};

/// `Site::code` for a range of a file.
std::string code_at(const LineIndex& lines, const TextRange& range);

/// Pairs the calls of two runs, also where code was renamed or moved, and tells what is left over.
Difference subtract(const TargetBaseline& now, const TargetBaseline& before);

}  // namespace shardlens
