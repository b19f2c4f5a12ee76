#pragma once

#include "server/analysis/diagnostic.h"
#include "server/features/listing.h"
#include "server/features/rank_map.h"

namespace shardlens {

/// Draws the lanes of a finding as text. Each lane leads to the call in which its ranks wait.
Listing draw_hang(const Diagnostic& hang, const RankMap& ranks);

}  // namespace shardlens
