#pragma once

#include <compare>
#include <cstddef>
#include <map>
#include <optional>
#include <vector>

#include "server/analysis/hangs/disagreements.h"
#include "server/trace/trace.h"

namespace shardlens::hangs {

/// A call of one of the recorded ranks: positions in `Meetings::ranks` and in its `calls`.
struct CallId {
  std::size_t rank = 0;
  std::size_t index = 0;

  auto operator<=>(const CallId&) const = default;
};

/// A collective, or one end of a message, that a rank started.
struct StartedCall {
  Id op = kNone;
  const Collective* collective = nullptr;
  std::size_t meeting = 0;
  int group = 0;     ///< A number that all ranks agree on.
  int peer = -1;     ///< As in `collective`, but a `recv` from any rank has the one that sent.
  Id batch = kNone;  ///< The first op of the calls that were started as one; else its own op.
  bool batched = false;
};

/// The calls that belong together: the nth on a group's backend, or the nth from one rank to
/// another. Only Gloo tells messages apart by their tags.
struct Meeting {
  struct Mismatch {
    Disagreement::Kind kind = Disagreement::Kind::kOperation;
    CallId first, second;
  };

  std::vector<std::size_t> members;          ///< The recorded ranks that should come.
  std::map<std::size_t, std::size_t> calls;  ///< Of those that do, the index of the call.
  std::optional<Mismatch> mismatch;
};

struct Meetings {
  struct Rank {
    const Trace* trace = nullptr;
    std::vector<StartedCall> calls;  ///< In order.
  };

  explicit Meetings(const std::vector<const Trace*>& traces);

  [[nodiscard]] const StartedCall& at(CallId call) const {
    return ranks[call.rank].calls[call.index];
  }
  [[nodiscard]] const Group& group_of(CallId call) const {
    return ranks[call.rank].trace->groups[at(call).collective->group];
  }

  std::vector<Rank> ranks;
  std::vector<Meeting> meetings;
};

[[nodiscard]] inline bool is_message(const Collective& collective) {
  return collective.kind == CollectiveKind::kSend || collective.kind == CollectiveKind::kRecv;
}

/// A global rank's position in a group.
[[nodiscard]] std::size_t position_in(const Group& group, int rank);

}  // namespace shardlens::hangs
