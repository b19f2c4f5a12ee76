#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/trace/trace.h"

namespace shardlens::graph {

/// The part of a trace that makes one graph: the forward and backward ops in [`begin`, `end`), and
/// the roles of the values in [`first_value`, `end_value`).
struct Extent {
  std::string name;
  Id begin = 0;
  Id end = 0;
  Id first_value = 0;
  Id end_value = 0;
  bool exported = false;
  std::vector<bool> aside;  ///< By op, if not empty: it is no part of the step, as an evaluation.
};

/// The first reported training step that has a backward pass, else all that the script ran forward.
Extent recorded_extent(const Trace& trace);

/// The graphs of an exported trace whose `graph` facts have this `role`: "joint", "partitioned" or
/// "subgraph".
std::vector<Extent> exported_extents(const Trace& trace, std::string_view role);

inline bool is_in_step(const Context& context) {
  return context.phase == Phase::kForward || context.phase == Phase::kBackward;
}

}  // namespace shardlens::graph
