#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "server/analysis/validation/batches.h"
#include "server/analysis/validation/parameter_pairing.h"

namespace shardlens::validation {

/// The script on one rank, from the ranks' initial parameters and on all their batches.
struct WholeBatchRun {
  std::shared_ptr<const Dataflow> alone;
  Values values;  ///< Holds its `pieces_of_step`.
  ParameterPairing parameters;
  Batches batches;
};

/// Throws `Incomparable` if the script does not get to its end.
using RunAlone = std::function<std::shared_ptr<const Dataflow>(const Given&)>;

/// The parameters, gradients and losses.
std::vector<Piece> pieces_of_step(const Dataflow& rank);

/// Runs the script as it is and, if it then has other numbers than the ranks, again with theirs.
/// Has `ours` keep the ranks' `pieces_of_step`. Throws `Incomparable`.
WholeBatchRun run_on_whole_batch(const Ranks& ranks, Values& ours, const RunAlone& run_alone);

}  // namespace shardlens::validation
