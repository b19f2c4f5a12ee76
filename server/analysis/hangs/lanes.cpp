#include "server/analysis/hangs/lanes.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/collectives.h"
#include "server/analysis/hangs/meetings.h"
#include "server/trace/notation.h"

namespace shardlens::hangs {
namespace {

constexpr std::size_t kPassedCallsShown = 2;

Lane lane_of(const Side& side, const Disagreement& found) {
  const Trace& trace = *side.trace;
  Lane lane{.waits = side.op != kNone};
  if (lane.waits) {
    lane.stand = {place_of(side), spell_stand(side)};
  } else if (found.kind == Disagreement::Kind::kRepeats) {
    lane.stand.message = fmt::format("leaves the loop after {} rounds", side.repeats);
  } else {
    lane.stand.message = "goes on to the end of the script";
  }
  for (Id op = lane.waits ? side.op : static_cast<Id>(trace.ops.size());
       op-- > 0 && lane.passed.size() < kPassedCallsShown;) {
    if (trace.calls[trace.ops[op].call].collective) {
      const Side earlier{&trace, op};
      lane.passed.insert(lane.passed.begin(), {place_of(earlier), spell_stand(earlier)});
    }
  }
  return lane;
}

}  // namespace

std::vector<Lane> lanes_of(const Disagreement& found) {
  std::map<int, Side> sides = {{found.first.trace->rank, found.first},
                               {found.second.trace->rank, found.second}};
  for (const Side& side : found.others) {
    sides.emplace(side.trace->rank, side);
  }
  std::vector<Lane> lanes;
  for (const auto& [rank, side] : sides) {
    Lane lane = lane_of(side, found);
    auto same = std::ranges::find_if(lanes, [&](const Lane& other) {
      return other.stand == lane.stand && other.passed == lane.passed;
    });
    if (same == lanes.end()) {
      same = lanes.insert(same, std::move(lane));
    }
    same->ranks.push_back(rank);
  }
  return lanes;
}

const Collective& collective_of(const Side& side) {
  return *side.trace->calls[side.trace->ops[side.op].call].collective;
}

Location place_of(const Side& side) { return side.trace->location_of(side.trace->ops[side.op]); }

std::string spell_call(const Side& side) {
  const CollectiveSummary call = summarize_collective(*side.trace, side.op);
  return fmt::format("{} on `{}`", spell(call.kind), call.axis);
}

std::string spell_stand(const Side& side) {
  const Collective& call = collective_of(side);
  if (!is_message(call)) {
    return spell_call(side);
  }
  return fmt::format("{} {} {}{}", spell(call.kind),
                     call.kind == CollectiveKind::kSend ? "to" : "from",
                     call.peer < 0 ? "any rank" : fmt::format("rank {}", call.peer),
                     call.tag == 0 || call.nccl ? "" : fmt::format(" with tag {}", call.tag));
}

}  // namespace shardlens::hangs
