#include "server/analysis/hangs/meetings.h"

#include <algorithm>
#include <set>
#include <string>
#include <tuple>
#include <utility>

namespace shardlens::hangs {
namespace {

using Kind = Disagreement::Kind;

/// Calls on one route meet in order. A collective has no sender, receiver or tag.
struct Route {
  int group = 0;
  bool nccl = false;
  int sender = -1;
  int receiver = -1;
  std::int64_t tag = 0;

  auto operator<=>(const Route&) const = default;
};

using GroupNumbers = std::map<std::pair<std::vector<int>, std::string>, int>;

std::vector<StartedCall> calls_of(const Trace& trace, GroupNumbers& numbers) {
  std::vector<int> groups;
  for (const Group& group : trace.groups) {
    const int next = static_cast<int>(numbers.size());
    groups.push_back(numbers.try_emplace({group.ranks, group.key}, next).first->second);
  }
  std::map<Id, int> senders;
  for (const Wait& wait : trace.waits) {
    senders[wait.op] = wait.source;
  }
  std::vector<StartedCall> calls;
  auto batch = trace.batches.begin();
  for (Id op = 0; op < std::ssize(trace.ops); ++op) {
    const auto& collective = trace.calls[trace.ops[op].call].collective;
    if (!collective || collective->group == kNone || trace.ops[op].failed ||
        trace.ops[op].compound) {
      continue;
    }
    while (batch != trace.batches.end() && batch->last < op) {
      ++batch;
    }
    const bool batched = batch != trace.batches.end() && batch->first <= op;
    const bool from_any = collective->kind == CollectiveKind::kRecv && collective->peer < 0;
    calls.push_back({.op = op,
                     .collective = &*collective,
                     .group = groups[collective->group],
                     .peer = from_any && senders.contains(op) ? senders[op] : collective->peer,
                     .batch = batched ? batch->first : op,
                     .batched = batched});
  }
  return calls;
}

Route route_of(const StartedCall& call, int rank) {
  const Collective& collective = *call.collective;
  Route route{call.group, collective.nccl};
  if (is_message(collective)) {
    const bool sends = collective.kind == CollectiveKind::kSend;
    route.sender = sends ? rank : call.peer;
    route.receiver = sends ? call.peer : rank;
    route.tag = collective.nccl ? 0 : collective.tag;
  }
  return route;
}

/// Whether what `from` sends to `to` in an all-to-all is not what that one expects.
bool splits_differ(const Meetings& all, CallId from, CallId to) {
  const Group& group = all.group_of(from);
  const auto& sent = all.at(from).collective->sent;
  const auto& received = all.at(to).collective->received;
  return sent.size() == group.ranks.size() && received.size() == group.ranks.size() &&
         sent[position_in(group, all.ranks[to.rank].trace->rank)] !=
             received[position_in(group, all.ranks[from.rank].trace->rank)];
}

std::optional<Kind> difference(const Collective& ours, const Collective& theirs) {
  if (ours.kind != theirs.kind && !is_message(ours)) {
    return Kind::kOperation;
  }
  const bool sized = ours.kind != CollectiveKind::kAllToAll;
  if (ours.kind != CollectiveKind::kBarrier &&
      (ours.dtype != theirs.dtype || (sized && ours.bytes != theirs.bytes))) {
    return Kind::kPayload;
  }
  if (ours.reduce != theirs.reduce) {
    return Kind::kReduction;
  }
  return ours.peer != theirs.peer && !is_message(ours) ? std::optional(Kind::kRoot) : std::nullopt;
}

/// `tags` are those of all sends on the meeting's route.
std::optional<Meeting::Mismatch> find_mismatch(const Meetings& all, const Meeting& meeting,
                                               const std::set<std::int64_t>& tags) {
  CallId first{meeting.calls.begin()->first, meeting.calls.begin()->second};
  for (const auto& [rank, index] : meeting.calls) {
    CallId other{rank, index};
    if (all.at(first).collective->kind == CollectiveKind::kRecv) {
      std::swap(first, other);
    }
    const Collective& ours = *all.at(first).collective;
    const Collective& theirs = *all.at(other).collective;
    if (ours.tag != theirs.tag && tags.contains(theirs.tag)) {
      return {{Kind::kTag, first, other}};
    }
    if (const auto kind = difference(ours, theirs)) {
      return {{*kind, first, other}};
    }
  }
  if (all.at(first).collective->kind != CollectiveKind::kAllToAll) {
    return std::nullopt;
  }
  for (const auto& [sender, sending] : meeting.calls) {
    for (const auto& [receiver, receiving] : meeting.calls) {
      if (splits_differ(all, {sender, sending}, {receiver, receiving})) {
        return {{Kind::kSplits, {sender, sending}, {receiver, receiving}}};
      }
    }
  }
  return std::nullopt;
}

std::vector<std::size_t> recorded_among(const std::vector<int>& members,
                                        const std::vector<const Trace*>& traces) {
  std::vector<std::size_t> recorded;
  for (std::size_t rank = 0; rank < traces.size(); ++rank) {
    if (std::ranges::find(members, traces[rank]->rank) != members.end()) {
      recorded.push_back(rank);
    }
  }
  return recorded;
}

}  // namespace

Meetings::Meetings(const std::vector<const Trace*>& traces) {
  struct OnRoute {
    std::vector<std::size_t> members;
    std::vector<std::size_t> meetings;
    std::set<std::int64_t> tags;
  };
  std::map<Route, OnRoute> routes;
  GroupNumbers numbers;
  for (std::size_t rank = 0; rank < traces.size(); ++rank) {
    const Trace& trace = *traces[rank];
    std::vector<StartedCall>& calls = ranks.emplace_back(&trace, calls_of(trace, numbers)).calls;
    std::map<Route, std::size_t> counts;
    for (std::size_t index = 0; index < calls.size(); ++index) {
      StartedCall& call = calls[index];
      const Route route = route_of(call, trace.rank);
      const auto [entry, fresh] = routes.try_emplace(route);
      OnRoute& on_route = entry->second;
      if (fresh) {
        on_route.members = is_message(*call.collective)
                               ? recorded_among({route.sender, route.receiver}, traces)
                               : recorded_among(trace.groups[call.collective->group].ranks, traces);
      }
      const std::size_t nth = counts[route]++;
      if (nth == on_route.meetings.size()) {
        on_route.meetings.push_back(meetings.size());
        meetings.push_back({on_route.members});
      }
      if (call.collective->kind == CollectiveKind::kSend) {
        on_route.tags.insert(call.collective->tag);
      }
      call.meeting = on_route.meetings[nth];
      meetings[call.meeting].calls[rank] = index;
    }
  }
  for (const auto& [route, on_route] : routes) {
    for (const std::size_t meeting : on_route.meetings) {
      meetings[meeting].mismatch = find_mismatch(*this, meetings[meeting], on_route.tags);
    }
  }
}

std::size_t position_in(const Group& group, int rank) {
  return static_cast<std::size_t>(std::ranges::find(group.ranks, rank) - group.ranks.begin());
}

}  // namespace shardlens::hangs
