#pragma once

#include <vector>

#include "server/analysis/graph/outline.h"

namespace shardlens::graph {

/// Replaces each section that repeats an earlier one, wherever that stands, by a childless one with
/// `same_as` set. Neighbours that repeat the same one become a single section, together with the
/// work that FSDP does between them if that has been seen before too.
std::vector<Section> fold_repeats(std::vector<Section> phases);

}  // namespace shardlens::graph
