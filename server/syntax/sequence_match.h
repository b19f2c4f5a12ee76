#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace shardlens::syntax {

using Keys = std::span<const std::uint64_t>;
/// Positions of equal items in two sequences.
using Matches = std::vector<std::pair<int, int>>;

/// A long common subsequence, found as patience diff does: items that occur once on each side are
/// trusted first. Each position is in one pair at most.
Matches match_in_order(Keys left, Keys right);

/// Those, and also the runs that moved: an item that is left over once on each side, with its equal
/// neighbours.
Matches match_with_moves(Keys left, Keys right);

}  // namespace shardlens::syntax
