#pragma once

#include <vector>

#include "server/cli/baseline/baseline.h"
#include "server/cli/outcome.h"
#include "server/cli/output/places.h"

namespace shardlens::cli {

/// What a baseline keeps of an analysed target. `places` counts paths from the project's folder.
TargetBaseline snapshot(const TargetOutcome& target, const Places& places);

/// Judges an analysed target by its baseline. More traffic on a mesh axis becomes
/// `communication-regression` at the lines that cause it, graph breaks that the baseline knows
/// become notes, and a remark tells what else changed.
void compare_with_baseline(TargetOutcome& target, const TargetBaseline& baseline,
                           const Places& places);

}  // namespace shardlens::cli
