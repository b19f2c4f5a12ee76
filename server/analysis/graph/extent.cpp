#include "server/analysis/graph/extent.h"

#include <algorithm>

#include "server/analysis/step_parts.h"

namespace shardlens::graph {

Extent recorded_extent(const Trace& trace) {
  Extent extent{.end = static_cast<Id>(trace.ops.size()),
                .end_value = static_cast<Id>(trace.values.size())};
  const StepParts parts(trace);
  const auto backward =
      std::ranges::find(trace.ops.begin() + parts.begin, trace.ops.end(), Phase::kBackward,
                        [&](const Op& op) { return trace.contexts[op.context].phase; });
  if (backward == trace.ops.end()) {
    return extent;
  }
  const int step = trace.contexts[backward->context].step;
  for (Id op = 0; op < extent.end; ++op) extent.aside.push_back(!parts.is_in_step(op));
  extent.begin = parts.begin;
  for (Id index = parts.begin; index < extent.end; index = trace.ops[index].end) {
    const int other = trace.contexts[trace.ops[index].context].step;
    if (other < step) {
      extent.begin = trace.ops[index].end;
    } else if (other > step) {
      extent.end = index;
    }
  }
  return extent;
}

std::vector<Extent> exported_extents(const Trace& trace, std::string_view role) {
  std::vector<Extent> extents;
  const auto values = static_cast<Id>(trace.values.size());
  bool open = false;
  for (const Fact& fact : trace.facts) {
    if (fact.kind != "graph") {
      continue;
    }
    const auto first_value =
        static_cast<Id>(std::clamp<double>(fact.number("first_value"), 0, values));
    if (open) {
      extents.back().end = fact.before;
      extents.back().end_value = first_value;
    }
    open = fact.text("role") == role;
    if (open) {
      extents.push_back({.name = fact.text("name"),
                         .begin = fact.before,
                         .end = static_cast<Id>(trace.ops.size()),
                         .first_value = first_value,
                         .end_value = values,
                         .exported = true});
    }
  }
  return extents;
}

}  // namespace shardlens::graph
