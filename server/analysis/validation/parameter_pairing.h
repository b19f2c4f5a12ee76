#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "server/analysis/validation/counterparts.h"

/// Tells which of the ranks' tensors make up each parameter of the script on one rank.
namespace shardlens::validation {

struct ParameterPairing {
  std::vector<Counterparts> pairs;
  /// What the script on one rank needs in order to start as the ranks do.
  std::vector<GivenMemory> given;
  /// Plain shards among those were taken to lie side by side, in the order of the ranks.
  bool is_guessed = false;
  /// Of what is held on one rank and not on some of the others, the change over the whole run.
  std::shared_ptr<std::deque<Parameter>> whole_runs = std::make_shared<std::deque<Parameter>>();
};

/// The values must hold `pieces_of_parameters`. Throws `Incomparable`.
ParameterPairing pair_parameters(const Ranks& ranks, const Values& ours, const Dataflow& alone,
                                 const Values& theirs);

}  // namespace shardlens::validation
