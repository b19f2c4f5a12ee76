#pragma once

#include <optional>

#include "server/analysis/validation/alignment.h"
#include "server/analysis/validation/whole_batch_run.h"

namespace shardlens::validation {

/// A gradient, or a parameter's change, that is not that of the script on one rank.
struct StepDifference {
  const Counterparts* pair = nullptr;
  const Counterparts::Copy* copy = nullptr;
  std::size_t update = 0;
  Aspect aspect;
  bool is_gradient = false;
  Comparison comparison;
  bool between_replicas = false;  ///< They also differ from each other.
};

/// What is known when the first one is found.
struct StepContext {
  const Alignment& alignment;
  const Values& values;
  const WholeBatchRun& run;
  bool modules_agree = false;
  std::optional<int> wrong_loss;  ///< The first step whose loss differs.
  bool has_losses = false;        ///< Any was compared.
  int step = 0;
};

/// Gives the judgement the place where the difference begins, or a gap that says why it may be
/// meant.
void explain_difference(const StepContext& context, const StepDifference& difference,
                        Judgement& judgement);

}  // namespace shardlens::validation
