#include "server/features/timeline_lanes.h"

#include <algorithm>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "server/trace/notation.h"

namespace shardlens {

std::vector<TimelineLane> lanes_of(const Trace& trace, const estimate::Timeline& timeline) {
  std::vector<estimate::Span> spans = timeline.spans;
  std::ranges::stable_sort(spans, {}, &estimate::Span::start);
  std::map<std::pair<bool, Id>, std::vector<TimelineLane>> by_owner;
  for (const estimate::Span& span : spans) {
    const Op& op = trace.ops[span.op];
    const Id owner = span.is_collective ? trace.calls[op.call].collective->group
                                        : trace.contexts[op.context].stream;
    std::vector<TimelineLane>& lanes = by_owner[{span.is_collective, owner}];
    const auto free = std::ranges::find_if(
        lanes, [&](const TimelineLane& lane) { return lane.spans.back().end <= span.start; });
    if (free != lanes.end()) {
      free->spans.push_back(span);
    } else if (span.is_collective) {
      lanes.push_back({"communication, " + spell_group(trace.groups[owner]), {span}});
    } else {
      lanes.push_back({owner == 0 ? "compute" : fmt::format("compute, stream {}", owner), {span}});
    }
  }
  std::vector<TimelineLane> all;
  for (auto& [owner, lanes] : by_owner) std::ranges::move(lanes, std::back_inserter(all));
  return all;
}

}  // namespace shardlens
