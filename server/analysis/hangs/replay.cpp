#include "server/analysis/hangs/replay.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

namespace shardlens::hangs {
namespace {

bool is_on_objects(const Collective& collective) { return collective.dtype == "object"; }

bool reads_the_gpu(const Trace& trace, const Op& op) {
  return trace.calls[op.call].kind == Call::Kind::kRead &&
         std::ranges::any_of(trace.inputs(op), [&](Id value) {
           return !trace.storages[trace.values[value].storage].on_host;
         });
}

/// Gloo broadcasts along a binomial tree. A member needs those above it, and its own children.
bool are_linked_in_tree(std::size_t own, std::size_t other) {
  if (other > own) {
    return other - std::bit_floor(other) == own;
  }
  while (own > other) {
    own -= std::bit_floor(own);
  }
  return own == other;
}

}  // namespace

Replay::Replay(const Meetings& meetings) : meetings_(meetings) {
  for (const Meetings::Rank& rank : meetings.ranks) {
    ranks_.push_back(plan(rank));
  }
  for (bool moved = true; std::exchange(moved, false);) {
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      moved = advance_host(rank) || moved;
      moved = advance_calls(rank) || moved;
    }
  }
}

Replay::RankState Replay::plan(const Meetings::Rank& rank) {
  const Trace& trace = *rank.trace;
  RankState state{.calls = std::vector<CallState>(rank.calls.size())};
  std::map<Id, std::size_t> call_of_op;
  std::map<Id, std::vector<std::size_t>> batches;
  for (std::size_t index = 0; index < rank.calls.size(); ++index) {
    call_of_op[rank.calls[index].op] = index;
    batches[rank.calls[index].batch].push_back(index);
  }
  const auto wait_for = [&](std::size_t index) {
    const StartedCall& call = rank.calls[index];
    for (const std::size_t each :
         call.collective->nccl ? batches[call.batch] : std::vector{index}) {
      state.steps.push_back({Step::Kind::kWait, each});
    }
    if (call.collective->nccl &&
        (call.collective->kind == CollectiveKind::kBarrier || is_on_objects(*call.collective))) {
      state.steps.push_back({Step::Kind::kSynchronize});
    }
  };
  // By the group and, for a pair of ranks with a communicator of its own, the peer.
  std::map<std::pair<int, int>, std::size_t> last_on_communicator;
  const auto start = [&](std::size_t index) {
    const StartedCall& call = rank.calls[index];
    state.steps.push_back({Step::Kind::kStart, index});
    bool holds_host = is_on_objects(*call.collective);
    if (call.collective->nccl) {
      const bool connected = trace.groups[call.collective->group].connected;
      const bool is_pair = is_message(*call.collective) && !call.batched && !connected;
      const auto [last, fresh] =
          last_on_communicator.try_emplace({call.group, is_pair ? call.peer : -1}, index);
      const std::size_t before = std::exchange(last->second, index);
      if (!fresh) {
        state.calls[index].behind = rank.calls[before].batch == call.batch
                                        ? state.calls[before].behind
                                        : batches[rank.calls[before].batch];
      }
      // The first call creates the communicator, for which its members must come.
      holds_host = holds_host || (fresh && !connected && !call.batched);
    }
    if (holds_host) {
      wait_for(index);
    }
  };

  auto wait = trace.waits.begin();
  for (Id op = 0; op <= std::ssize(trace.ops); ++op) {
    for (; wait != trace.waits.end() && wait->before <= op; ++wait) {
      if (const auto call = call_of_op.find(wait->op); call != call_of_op.end()) {
        wait_for(call->second);
      }
    }
    if (const auto call = call_of_op.find(op); call != call_of_op.end()) {
      start(call->second);
    } else if (op < std::ssize(trace.ops) && reads_the_gpu(trace, trace.ops[op])) {
      state.steps.push_back({Step::Kind::kSynchronize});
    }
  }
  return state;
}

bool Replay::advance_host(std::size_t rank) {
  RankState& state = ranks_[rank];
  const std::size_t before = state.next;
  for (; state.next < state.steps.size(); ++state.next) {
    const auto [kind, index] = state.steps[state.next];
    if (kind == Step::Kind::kSynchronize) {
      if (state.awaited_ended < state.awaited.size()) {
        break;
      }
    } else if (kind == Step::Kind::kStart) {
      state.calls[index].after = state.awaited.size();
      state.started = index + 1;
      state.open.push_back(index);
    } else if (meetings_.at({rank, index}).collective->nccl) {
      state.awaited.push_back(index);
    } else if (!state.calls[index].ended) {
      break;
    }
  }
  return state.next != before;
}

bool Replay::advance_calls(std::size_t rank) {
  RankState& state = ranks_[rank];
  const auto has_ended = [&](std::size_t index) { return state.calls[index].ended; };
  bool moved = false;
  for (const std::size_t index : state.open) {
    CallState& call = state.calls[index];
    const StartedCall& started = meetings_.at({rank, index});
    if (!call.begun &&
        (!started.collective->nccl ||
         (call.after <= state.awaited_ended && std::ranges::all_of(call.behind, has_ended)))) {
      call.begun = moved = true;
    }
    if (call.begun && !meetings_.meetings[started.meeting].mismatch && !awaited_by({rank, index})) {
      call.ended = moved = true;
    }
  }
  std::erase_if(state.open, has_ended);
  while (state.awaited_ended < state.awaited.size() &&
         has_ended(state.awaited[state.awaited_ended])) {
    ++state.awaited_ended;
    moved = true;
  }
  return moved;
}

bool Replay::needs(CallId call, std::size_t member) const {
  const Collective& collective = *meetings_.at(call).collective;
  const int own = meetings_.ranks[call.rank].trace->rank;
  const int other = meetings_.ranks[member].trace->rank;
  if (collective.nccl) {
    return true;
  }
  if (collective.kind == CollectiveKind::kGather || collective.kind == CollectiveKind::kScatter) {
    return own == collective.peer || other == collective.peer;
  }
  if (collective.kind != CollectiveKind::kBroadcast) {
    return true;
  }
  const Group& group = meetings_.group_of(call);
  const auto from_root = [&](int rank) {
    const std::size_t size = group.ranks.size();
    return (position_in(group, rank) + size - position_in(group, collective.peer)) % size;
  };
  return are_linked_in_tree(from_root(own), from_root(other));
}

bool Replay::has_come(std::size_t member, const Meeting& meeting) const {
  const RankState& state = ranks_[member];
  if (const auto call = meeting.calls.find(member); call != meeting.calls.end()) {
    return state.calls[call->second].begun;
  }
  return meetings_.ranks[member].trace->ending != Trace::Ending::kFinished &&
         state.next == state.steps.size() && state.awaited_ended == state.awaited.size();
}

std::optional<std::size_t> Replay::awaited_by(CallId call) const {
  const Meeting& meeting = meetings_.meetings[meetings_.at(call).meeting];
  if (const auto& mismatch = meeting.mismatch) {
    for (const CallId side : {mismatch->first, mismatch->second}) {
      if (!has_come(side.rank, meeting)) {
        return side.rank;
      }
    }
    return std::nullopt;
  }
  for (const std::size_t member : meeting.members) {
    if (!has_come(member, meeting) && needs(call, member)) {
      return member;
    }
  }
  return std::nullopt;
}

CallId Replay::first_begun(CallId call) const {
  const RankState& state = ranks_[call.rank];
  while (!state.calls[call.index].begun) {
    const CallState& held = state.calls[call.index];
    call.index = held.after > state.awaited_ended
                     ? state.awaited[state.awaited_ended]
                     : *std::ranges::find_if(
                           held.behind, [&](std::size_t each) { return !state.calls[each].ended; });
  }
  return call;
}

std::optional<CallId> Replay::stand_of(std::size_t rank, bool to_the_end) const {
  const RankState& state = ranks_[rank];
  if (state.next < state.steps.size() && state.steps[state.next].kind == Step::Kind::kWait) {
    return CallId{rank, state.steps[state.next].call};
  }
  if (state.awaited_ended < state.awaited.size()) {
    return first_begun({rank, state.awaited[state.awaited_ended]});
  }
  return to_the_end && !state.open.empty() ? std::optional(first_begun({rank, state.open.front()}))
                                           : std::nullopt;
}

std::optional<CallId> Replay::obstacle(std::size_t member, const Meeting& meeting) const {
  const auto call = meeting.calls.find(member);
  if (call != meeting.calls.end() && call->second < ranks_[member].started) {
    return first_begun({member, call->second});
  }
  return stand_of(member, /*to_the_end=*/false);
}

}  // namespace shardlens::hangs
