#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/source_range.h"
#include "server/analysis/step_parts.h"
#include "server/trace/trace.h"

namespace shardlens {

/// Equal collectives of one source range, in however many layers they ran.
struct CollectiveSummary {
  CollectiveKind kind = CollectiveKind::kBarrier;
  std::string axis;  ///< As `spell_group` writes it.
  int group_size = 1;
  Phase phase = Phase::kSetup;
  bool implicit = false;
  std::int64_t count = 0;   ///< Calls in the whole run.
  std::int64_t bytes = 0;   ///< The full (gathered) size of one call.
  Location location;        ///< For a backward collective, the forward expression that caused it.
  std::string module;       ///< Its path, with `*` for indices that differ: "blocks.*.attention".
  std::string agent;        ///< The machinery at work, such as "fsdp"; empty for the model's code.
  bool after_loop = false;  ///< It follows the training loop, as an evaluation does.
  /// The lowest and the highest rank that take part, which tell the hosts that it crosses.
  int first_rank = 0, last_rank = 0;
  std::string bare_axis;    ///< `axis` as it is without the group's label.
  bool in_library = false;  ///< No module around it is the user's, so `location` tells little.

  [[nodiscard]] bool is_in_step() const { return phase != Phase::kSetup && !after_loop; }
  bool operator==(const CollectiveSummary&) const = default;
};

/// The collectives of a trace, in the order of their first calls. What is no part of a step counts
/// as set-up, and of a warm-up only what the step does not repeat. Groups of one rank are left out.
std::vector<CollectiveSummary> summarize_collectives(const Trace& trace, const StepParts& parts);

/// As baselines of version 1 count them: the first iteration with all that precedes it, by bare
/// axes.
std::vector<CollectiveSummary> summarize_first_iteration(const Trace& trace);

/// Its phase, or "after loop".
std::string_view spell_time(const CollectiveSummary& collective);

/// The one call that `op`, a collective, is. It leaves `after_loop` false.
CollectiveSummary summarize_collective(const Trace& trace, Id op);
/// The same, with the phase and `after_loop` that `parts` give it.
CollectiveSummary summarize_collective(const Trace& trace, Id op, const StepParts& parts);

/// The innermost op on DTensors that encloses `op`, and so communicates without being asked to;
/// kNone when there is none, or when only boundaries enclose it.
Id implicit_cause(const Trace& trace, Id op);

}  // namespace shardlens
