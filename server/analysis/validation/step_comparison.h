#pragma once

#include "server/analysis/sources.h"
#include "server/analysis/validation/results.h"
#include "server/analysis/validation/whole_batch_run.h"

namespace shardlens::validation {

/// Compares each step's loss, gradients and updates, and what Python reads of them, with those of
/// the script on one rank and the whole batch. `modules_agree` if each top-level module has been
/// found to compute what its unsharded form does. Throws `Incomparable`.
Judgement compare_step(Backend& backend, const Ranks& ranks, const RunAlone& run_alone,
                       const Sources& sources, bool modules_agree);

}  // namespace shardlens::validation
