#include "server/trace/trace.h"

namespace shardlens {

Location Trace::location_of_frame(Id frame) const {
  return frame == kNone ? Location{} : location_of_range(frames[frame].range);
}

Location Trace::location_of_range(Id range) const {
  if (range == kNone) {
    return {};
  }
  return {.file = files[ranges[range].file].path, .range = ranges[range].range};
}

}  // namespace shardlens
