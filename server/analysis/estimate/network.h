#pragma once

#include "server/analysis/collectives.h"
#include "server/analysis/estimate/hardware.h"

namespace shardlens::estimate {

/// How long one call takes once all members have come. As in NCCL's own model, each algorithm and
/// protocol has a latency and a bandwidth on the links that the group crosses, and the fastest
/// wins.
double nccl_seconds(const CollectiveSummary& collective, const Hardware& hardware);

}  // namespace shardlens::estimate
