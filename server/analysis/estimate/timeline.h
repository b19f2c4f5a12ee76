#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/analysis/estimate/work.h"
#include "server/analysis/settings.h"

namespace shardlens::estimate {

/// A kernel or a collective on the GPU. Times are seconds from the start of the step.
struct Span {
  Id op = kNone;
  bool is_collective = false;
  double start = 0;  ///< Of a collective, when this rank is ready for it.
  double end = 0;
  /// Of a collective, the part in which the rank runs no kernel and no earlier collective.
  double exposed = 0;

  /// What it adds to the step.
  [[nodiscard]] double cost() const { return is_collective ? exposed : end - start; }
};

/// A rank's step in time.
struct Timeline {
  std::vector<Span> spans;     ///< In the order in which the host issues them.
  std::vector<double> issued;  ///< For each span, when that is.
  double end = 0;
};

/// Plays the steps of the recorded ranks together: each host issues its ops, streams run them in
/// order and wait for each other's events, and a collective starts when all its recorded members
/// are ready. All begin at once, with idle GPUs. None if they wait for each other forever.
std::optional<std::vector<Timeline>> play(std::span<const Work> ranks, const Settings& settings);

}  // namespace shardlens::estimate
