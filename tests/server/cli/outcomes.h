#pragma once

#include <string>
#include <string_view>

#include "server/cli/outcome.h"
#include "tests/support/trace_builder.h"

namespace shardlens::cli::testing {

using shardlens::testing::TraceBuilder;

/// A finished target in the project "/p" whose rank 0 ran `run`, with no finding yet.
inline TargetOutcome target_of(const TraceBuilder& run, const std::string& name = "tiny") {
  TargetOutcome target{.name = name, .root = "/p"};
  target.configured.target = {.name = name, .world_size = run.trace.world_size};
  target.capture = {.target = name,
                    .script = run.trace.files.at(0).path,
                    .world_size = run.trace.world_size,
                    .ranks = {{0, run.build()}},
                    .finished = true};
  target.analysis.collectives = summarize_collectives(run.trace, StepParts(run.trace));
  target.analysis.cost = estimate_cost(target.analysis.collectives, 1, {});
  target.analysis.complete = true;
  return target;
}

inline Location location_of(TraceBuilder& run, std::string_view snippet) {
  return run.trace.location_of_range(run.range(snippet));
}

}  // namespace shardlens::cli::testing
