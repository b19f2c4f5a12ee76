#include "server/trace/trace.h"

#include <algorithm>

namespace shardlens {

bool Trace::has_fact(std::string_view kind) const {
  return std::ranges::find(facts, kind, &Fact::kind) != facts.end();
}

Location Trace::location_of_frame(Id frame) const {
  return frame == kNone ? Location{} : location_of_range(frames[frame].range);
}

bool Trace::runs_within(const Op& op, const Location& code) const {
  for (Id frame = contexts[op.context].frame; frame != kNone; frame = frames[frame].caller) {
    const Location place = location_of_frame(frame);
    if (place.file == code.file && code.range.contains(place.range)) return true;
  }
  return false;
}

Location Trace::location_of_range(Id range) const {
  if (range == kNone) {
    return {};
  }
  return {.file = files[ranges[range].file].path, .range = ranges[range].range};
}

}  // namespace shardlens
