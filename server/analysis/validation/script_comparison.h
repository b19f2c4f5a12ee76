#pragma once

#include "server/analysis/validation/results.h"

namespace shardlens::validation {

/// The script's results must equal those of the script on one rank, `alone`.
///
/// They are the gradients, and the last values that stand for the whole: DTensors, and plain
/// tensors that all ranks agree on. Values in between may differ, as a sum does before it is
/// divided by the number of ranks.
Judgement compare_script(Backend& backend, const Ranks& ranks, const Dataflow& alone);

}  // namespace shardlens::validation
