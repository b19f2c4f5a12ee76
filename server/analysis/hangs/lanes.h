#pragma once

#include <string>
#include <vector>

#include "server/analysis/diagnostic.h"
#include "server/analysis/hangs/disagreements.h"

/// Where the ranks of a disagreement stand, in the user's terms.
namespace shardlens::hangs {

using Side = Disagreement::Side;

/// For each rank that takes part, its last calls and the one in which it waits.
std::vector<Lane> lanes_of(const Disagreement& found);

/// These four need a side with an op.
const Collective& collective_of(const Side& side);
Location place_of(const Side& side);
/// "all_gather on `tp`".
std::string spell_call(const Side& side);
/// With the other end of a message, and the tag where that decides what it meets.
std::string spell_stand(const Side& side);

}  // namespace shardlens::hangs
