#pragma once

#include "server/analysis/analysis.h"

namespace shardlens {

/// The collectives, cost and memory of any recorded rank, as `analyze` gives them for rank 0. The
/// other fields stay empty.
Analysis measure_rank(const Trace& trace, const Settings& settings);

/// `Analysis::estimate` alone.
std::shared_ptr<const Estimate> estimate_of(const Capture& capture, const Settings& settings);

}  // namespace shardlens
