#pragma once

#include <set>
#include <string_view>
#include <vector>

#include "server/analysis/validation/dataflow.h"

/// Finds where a run's data enters its computation, so that another run can be handed it there.
namespace shardlens::validation {

/// The last op that picks or collects samples before they meet a parameter, or else the op that
/// draws or loads them.
struct DataEntry {
  enum class Kind : std::uint8_t { kSelection, kDraw, kConstant };

  Kind kind = Kind::kSelection;
  Id node = kNone;
  Id op = kNone;
  int output = 0;
  Piece piece;
  Place place;
  std::string_view expression;  ///< Equal in all traces.
  int micro_batch = 0;          ///< How many backward passes had ended before its first use.
};

/// In the order of the run.
std::vector<DataEntry> data_entries_of(const Dataflow& rank);
/// The same at the expressions of another run, which may select where this one takes everything.
std::vector<DataEntry> data_entries_at(const Dataflow& rank,
                                       const std::set<std::string_view>& expressions);

/// For each node, whether it comes from a parameter.
std::vector<bool> depends_on_parameters(const Dataflow& rank);
/// The roots of the backward passes that are single numbers.
std::vector<Piece> losses_of(const Dataflow& rank);

}  // namespace shardlens::validation
