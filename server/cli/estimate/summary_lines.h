#pragma once

#include <string>
#include <vector>

#include "server/cli/outcome.h"
#include "server/cli/output/places.h"

namespace shardlens::cli {

/// The lines of a target's summary that tell its estimate; plain text, not yet escaped. With
/// `places`, they also tell the costliest lines and what the peak consists of.
std::vector<std::string> describe_estimate(const TargetOutcome& target, const Places* places);

}  // namespace shardlens::cli
