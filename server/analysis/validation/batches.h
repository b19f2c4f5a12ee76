#pragma once

#include <optional>
#include <set>
#include <vector>

#include "server/analysis/validation/data_entries.h"
#include "server/analysis/validation/values.h"

namespace shardlens::validation {

/// How the ranks' data makes up that of the script on one rank.
struct Batches {
  int count = 1;              ///< Of different ones among the ranks.
  std::vector<int> of_rank;   ///< Equal for ranks that work on the same samples.
  bool are_joined = false;    ///< The script on one rank had other samples, or in another order.
  bool are_enlarged = false;  ///< It had only as many as one rank. They were taken to be rows.
  bool take_turns = false;    ///< It accumulates what the ranks compute side by side.

  std::vector<GivenResult> given;  ///< What it needs in order to have the ranks' data.
  std::set<Id> accounted;          ///< The first rank's nodes whose data it has, or is given.
  std::optional<Place> unjoined;   ///< Data that it neither has nor can be given.
};

/// `entries` has those of each rank. The values must hold the pieces of all entries. Throws
/// `Incomparable`.
Batches join_batches(const Ranks& ranks, const std::vector<std::vector<DataEntry>>& entries,
                     const Values& ours, const Dataflow& alone,
                     const std::vector<DataEntry>& entries_alone, const Values& theirs);

}  // namespace shardlens::validation
