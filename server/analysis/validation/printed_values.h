#pragma once

#include "server/analysis/sources.h"
#include "server/analysis/validation/alignment.h"
#include "server/analysis/validation/batches.h"

namespace shardlens::validation {

/// Compares what Python reads of a step that agrees with the alignment's reference: a logged loss,
/// a norm. What differs between the ranks is each one's own, and is left alone.
void compare_printed_values(const Alignment& alignment, const Values& values,
                            const Batches& batches, const Sources& sources, Judgement& judgement);

}  // namespace shardlens::validation
