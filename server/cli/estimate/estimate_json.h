#pragma once

#include <nlohmann/json_fwd.hpp>

#include "server/cli/outcome.h"
#include "server/cli/output/places.h"

namespace shardlens::cli {

/// A target's `estimate`, as docs/estimates.md describes it; null if it has none.
nlohmann::ordered_json estimate_json(const TargetOutcome& target, const Places& places);

}  // namespace shardlens::cli
