#include "server/analysis/hangs/disagreements.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <utility>

#include "server/analysis/hangs/loop_lengths.h"
#include "server/analysis/hangs/meetings.h"
#include "server/analysis/hangs/replay.h"

namespace shardlens {
namespace {

using hangs::CallId;
using hangs::Meetings;

class WaitForGraph {
 public:
  explicit WaitForGraph(const Meetings& meetings) : meetings_(meetings), replay_(meetings) {}

  std::vector<Disagreement> disagreements() && {
    for (std::size_t rank = 0; rank < meetings_.ranks.size(); ++rank) {
      const auto stand = replay_.stand_of(rank, /*to_the_end=*/true);
      if (!stand) {
        continue;
      }
      Disagreement& cause = found_[follow(*stand)];
      const Disagreement::Side side = side_of(*stand);
      const auto is_shown = [&](const auto& other) { return other.trace == side.trace; };
      if (!is_shown(cause.first) && !is_shown(cause.second) &&
          std::ranges::none_of(cause.others, is_shown)) {
        cause.others.push_back(side);
      }
    }
    return std::move(found_);
  }

 private:
  using Kind = Disagreement::Kind;

  /// Goes from a call to what it waits for, until that ends or repeats. Returns the finding.
  std::size_t follow(CallId call) {
    std::vector<CallId> path;
    while (!causes_.contains(call)) {
      if (const auto seen = std::ranges::find(path, call); seen != path.end()) {
        keep(call, of_cycle({seen, path.end()}));
        break;
      }
      path.push_back(call);
      const hangs::Meeting& meeting = meetings_.meetings[meetings_.at(call).meeting];
      const auto member = replay_.awaited_by(call);
      if (!member && meeting.mismatch) {
        keep(call, of_mismatch(*meeting.mismatch));
        for (const auto& [rank, index] : meeting.calls) {
          causes_[{rank, index}] = causes_[call];
        }
      } else if (const auto next = replay_.obstacle(member.value(), meeting)) {
        call = *next;
      } else {
        keep(call, {Kind::kMissing, side_of(call), {meetings_.ranks[*member].trace}});
      }
    }
    const std::size_t cause = causes_[call];
    for (const CallId each : path) {
      causes_[each] = cause;
    }
    return cause;
  }

  void keep(CallId call, Disagreement disagreement) {
    causes_[call] = found_.size();
    found_.push_back(std::move(disagreement));
  }

  [[nodiscard]] Disagreement of_mismatch(const hangs::Meeting::Mismatch& mismatch) const {
    auto [kind, first, second] = mismatch;
    const bool has_direction = kind == Kind::kSplits || kind == Kind::kTag;
    if (!has_direction && !is_out_of_line(first, second) && is_out_of_line(second, first)) {
      std::swap(first, second);
    }
    return {kind, side_of(first), side_of(second)};
  }

  [[nodiscard]] Disagreement of_cycle(std::vector<CallId> cycle) const {
    const auto precedence = [&](std::size_t at) {
      return std::pair(!is_out_of_line(cycle[at], cycle[(at + 1) % cycle.size()]), cycle[at].rank);
    };
    std::size_t first = 0;
    for (std::size_t at = 1; at < cycle.size(); ++at) {
      first = precedence(at) < precedence(first) ? at : first;
    }
    std::rotate(cycle.begin(), cycle.begin() + static_cast<std::ptrdiff_t>(first), cycle.end());
    Disagreement found{Kind::kCycle, side_of(cycle[0]), side_of(cycle[1 % cycle.size()])};
    for (std::size_t at = 2; at < cycle.size(); ++at) {
      found.others.push_back(side_of(cycle[at]));
    }
    return found;
  }

  /// Whether the call stands on a line where the rank of `other` never communicates.
  [[nodiscard]] bool is_out_of_line(CallId call, CallId other) const {
    const Trace& trace = *meetings_.ranks[call.rank].trace;
    const Location place = trace.location_of(trace.ops[meetings_.at(call).op]);
    const auto& [their_trace, their_calls] = meetings_.ranks[other.rank];
    return std::ranges::none_of(their_calls, [&, theirs = their_trace](const auto& each) {
      return theirs->location_of(theirs->ops[each.op]) == place;
    });
  }

  [[nodiscard]] Disagreement::Side side_of(CallId call) const {
    return {meetings_.ranks[call.rank].trace, meetings_.at(call).op};
  }

  const Meetings& meetings_;
  hangs::Replay replay_;
  std::vector<Disagreement> found_;
  std::map<CallId, std::size_t> causes_;
};

}  // namespace

std::vector<Disagreement> find_disagreements(const std::vector<const Trace*>& ranks,
                                             const Sources& sources) {
  const Meetings meetings(ranks);
  std::vector<Disagreement> found = WaitForGraph(meetings).disagreements();
  for (std::size_t first = 0; first < ranks.size() && found.empty(); ++first) {
    for (std::size_t second = first + 1; second < ranks.size(); ++second) {
      if (auto loops =
              hangs::compare_loops(meetings.ranks[first], meetings.ranks[second], sources)) {
        found.push_back(std::move(*loops));
      }
    }
  }
  return found;
}

}  // namespace shardlens
