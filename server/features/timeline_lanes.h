#pragma once

#include <string>
#include <vector>

#include "server/analysis/estimate/timeline.h"

namespace shardlens {

/// A row of a picture of a rank's step. Its spans are in order, and do not overlap.
struct TimelineLane {
  std::string name;  ///< "compute", "compute, stream 2" or "communication, tp".
  std::vector<estimate::Span> spans;
};

/// One for each stream that computes, then one for each group, or more where its calls overlap.
std::vector<TimelineLane> lanes_of(const Trace& trace, const estimate::Timeline& timeline);

}  // namespace shardlens
