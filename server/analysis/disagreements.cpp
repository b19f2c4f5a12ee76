#include "server/analysis/disagreements.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "server/analysis/variance/operators.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using Kind = Disagreement::Kind;
using Side = Disagreement::Side;

/// The collectives of one rank, in order.
struct Schedule {
  const Trace* trace = nullptr;
  std::vector<Id> collectives;
  std::vector<Id> messages;
  std::map<int, std::vector<Id>> sends;     ///< By the other rank.
  std::map<int, std::vector<Id>> receives;  ///< Likewise; -1 is any rank.
  std::vector<int> groups;                  ///< For each group, a number that all ranks agree on.

  [[nodiscard]] const Collective& at(Id op) const {
    return *trace->calls[trace->ops[op].call].collective;
  }
  [[nodiscard]] int group_of(Id op) const { return groups[at(op).group]; }
  [[nodiscard]] bool finished() const { return trace->ending == Trace::Ending::kFinished; }
};

Schedule schedule_of(const Trace& trace, std::map<std::vector<int>, int>& numbers) {
  Schedule schedule{&trace};
  for (const Group& group : trace.groups) {
    schedule.groups.push_back(
        numbers.try_emplace(group.ranks, static_cast<int>(numbers.size())).first->second);
  }
  for (Id op = 0; op < std::ssize(trace.ops); ++op) {
    const auto& collective = trace.calls[trace.ops[op].call].collective;
    if (!collective || collective->group == kNone || trace.ops[op].failed) {
      continue;
    }
    if (collective->kind == CollectiveKind::kSend) {
      schedule.sends[collective->peer].push_back(op);
      schedule.messages.push_back(op);
    } else if (collective->kind == CollectiveKind::kRecv) {
      schedule.receives[collective->peer].push_back(op);
      schedule.messages.push_back(op);
    } else {
      schedule.collectives.push_back(op);
    }
  }
  return schedule;
}

std::optional<Kind> difference(const Collective& ours, const Collective& theirs) {
  if (ours.kind != theirs.kind) {
    return Kind::kOperation;
  }
  // All-to-all may be uneven, and the size of a pickled object is not known to its receiver here.
  const bool sized = ours.kind != CollectiveKind::kAllToAll && ours.dtype != "u8";
  if (ours.kind != CollectiveKind::kBarrier &&
      (ours.dtype != theirs.dtype || (sized && ours.bytes != theirs.bytes))) {
    return Kind::kPayload;
  }
  if (ours.reduce != theirs.reduce) {
    return Kind::kReduction;
  }
  return ours.peer != theirs.peer ? std::optional(Kind::kRoot) : std::nullopt;
}

/// The collectives of `schedule` in which `other` takes part.
std::vector<Id> shared_with(const Schedule& schedule, int other) {
  std::vector<bool> member;
  for (const Group& group : schedule.trace->groups) {
    member.push_back(std::ranges::count(group.ranks, other) > 0);
  }
  std::vector<Id> shared;
  for (const Id op : schedule.collectives) {
    if (member[schedule.at(op).group]) {
      shared.push_back(op);
    }
  }
  return shared;
}

/// Whether the script goes on before the call has ended, so that others may overtake it.
bool runs_behind(const Trace& trace, Id op) {
  const Call& call = trace.calls[trace.ops[op].call];
  const Argument* flag = variance::find_argument(call, "async_op");
  return trace.ops[op].parent == kNone && (flag == nullptr || flag->integer != 0);
}

/// Puts first the side that stands on a line where the other rank never communicates.
Disagreement oriented(Kind kind, Side ours, Side theirs, const Schedule& our_schedule,
                      const Schedule& their_schedule) {
  const auto also_on = [](const Side& side, const Schedule& other) {
    const Location place = side.trace->location_of(side.trace->ops[side.op]);
    return std::ranges::any_of(other.collectives, [&](Id op) {
      return other.trace->location_of(other.trace->ops[op]) == place;
    });
  };
  if (also_on(ours, their_schedule) && !also_on(theirs, our_schedule)) {
    std::swap(ours, theirs);
  }
  return {kind, ours, theirs};
}

/// Brings the next call in `group` to `position`, past calls that run behind. False if it cannot.
bool overtake(const Schedule& schedule, std::vector<Id>& calls, std::size_t position, int group) {
  const auto begin = calls.begin() + static_cast<std::ptrdiff_t>(position);
  for (auto call = begin; call != calls.end(); ++call) {
    if (schedule.group_of(*call) == group) {
      std::rotate(begin, call, call + 1);
      return true;
    }
    if (!runs_behind(*schedule.trace, *call)) {
      break;
    }
  }
  return false;
}

std::optional<Disagreement> compare_collectives(const Schedule& ours, const Schedule& theirs) {
  std::vector<Id> our_calls = shared_with(ours, theirs.trace->rank);
  std::vector<Id> their_calls = shared_with(theirs, ours.trace->rank);
  const std::size_t common = std::min(our_calls.size(), their_calls.size());
  for (std::size_t index = 0; index < common; ++index) {
    const bool meet = overtake(theirs, their_calls, index, ours.group_of(our_calls[index])) ||
                      overtake(ours, our_calls, index, theirs.group_of(their_calls[index]));
    const Side our{ours.trace, our_calls[index]};
    const Side their{theirs.trace, their_calls[index]};
    if (const auto kind =
            meet ? difference(ours.at(our.op), theirs.at(their.op)) : Kind::kOperation) {
      return oriented(*kind, our, their, ours, theirs);
    }
  }
  if (our_calls.size() > common && theirs.finished()) {
    return Disagreement{Kind::kMissing, {ours.trace, our_calls[common]}, {theirs.trace}};
  }
  if (their_calls.size() > common && ours.finished()) {
    return Disagreement{Kind::kMissing, {theirs.trace, their_calls[common]}, {ours.trace}};
  }
  return std::nullopt;
}

/// The body of the loop with that header, unless it may end otherwise than with its last item, or
/// DDP's `join` may stand in for the ranks that are done.
std::optional<TextRange> body_of_plain_loop(const Location& header, const Sources& sources) {
  syntax::Node loop = sources.node(header);
  while (loop && loop.kind() != "for_statement") {
    loop = loop.parent();
  }
  bool plain =
      loop && sources.files_with(".join():").empty() && sources.files_with("Join(").empty();
  loop.walk([&](const syntax::Node& node, int /*depth*/) {
    const std::string_view kind = node.kind();
    plain = plain && kind != "break_statement" && kind != "return_statement" &&
            kind != "continue_statement";
    return plain;
  });
  return plain ? std::optional(loop.field("body").range()) : std::nullopt;
}

/// Ranks that agree as far as they ran still hang if a loop that communicates is longer on one.
std::optional<Disagreement> compare_loops(const Schedule& ours, const Schedule& theirs,
                                          const Sources& sources) {
  const auto lengths_of = [](const Trace& trace) {
    std::map<Location, int> lengths;
    for (const Fact& fact : trace.facts) {
      if (fact.kind == "loop_left" && fact.number("length") > 0) {
        lengths.try_emplace(trace.location_of_frame(fact.frame),
                            static_cast<int>(std::min(fact.number("length"), 1e9)));
      }
    }
    return lengths;
  };
  auto their_lengths = lengths_of(*theirs.trace);
  for (const auto& [header, length] : lengths_of(*ours.trace)) {
    const auto [shorter, longer] = std::minmax(length, their_lengths[header]);
    const auto body =
        shorter > 0 && shorter < longer ? body_of_plain_loop(header, sources) : std::nullopt;
    const Schedule& waiting = length == longer ? ours : theirs;
    const Trace& trace = *waiting.trace;
    const Trace* done = length == longer ? theirs.trace : ours.trace;
    for (const Id op : body ? shared_with(waiting, done->rank) : std::vector<Id>()) {
      for (Id frame = trace.contexts[trace.ops[op].context].frame; frame != kNone;
           frame = trace.frames[frame].caller) {
        const Location place = trace.location_of_frame(frame);
        if (place.file == header.file && body->contains(place.range)) {
          return Disagreement{Kind::kRepeats, {&trace, op, longer}, {done, kNone, shorter}};
        }
      }
    }
  }
  return std::nullopt;
}

/// The other rank's call that a message's `op` pairs with; none if that is not known.
std::optional<Side> counterpart(const Schedule& ours, Id op,
                                const std::vector<Schedule>& schedules) {
  const bool sends = ours.at(op).kind == CollectiveKind::kSend;
  const int peer = ours.at(op).peer;
  const auto theirs = std::ranges::find(
      schedules, peer, [](const Schedule& schedule) { return schedule.trace->rank; });
  if (theirs == schedules.end() || theirs->receives.contains(-1)) {
    return std::nullopt;
  }
  const std::vector<Id>& calls = (sends ? ours.sends : ours.receives).at(peer);
  const auto nth = std::ranges::lower_bound(calls, op) - calls.begin();
  const auto& answers = sends ? theirs->receives : theirs->sends;
  const auto answer = answers.find(ours.trace->rank);
  return answer == answers.end() || nth >= std::ssize(answer->second)
             ? std::nullopt
             : std::optional(Side{theirs->trace, answer->second[nth]});
}

/// Lets each rank go on until a blocking `send` or `recv` holds it. `isend` and `irecv` are the
/// same operators, so the source tells which calls block.
std::optional<Disagreement> find_cycle(const std::vector<Schedule>& schedules,
                                       const Sources& sources) {
  std::map<const Trace*, std::size_t> passed;
  std::map<const Trace*, Id> stands_at;
  std::optional<std::pair<Side, const Trace*>> stuck;
  for (bool moved = true; std::exchange(moved, false);) {
    stuck.reset();
    for (const Schedule& ours : schedules) {
      for (std::size_t& next = passed[ours.trace]; next < ours.messages.size(); ++next) {
        const Id op = ours.messages[next];
        const auto [place, fresh] = stands_at.try_emplace(ours.trace, op);
        moved = moved || fresh || std::exchange(place->second, op) != op;
        place->second = op;
        const auto other = counterpart(ours, op, schedules);
        if (!other || (stands_at.contains(other->trace) && stands_at[other->trace] >= other->op)) {
          continue;
        }
        const auto call = sources.call(ours.trace->location_of(ours.trace->ops[op]));
        if (call && call->name == spell(ours.at(op).kind) &&
            call->callee.find("dist") != std::string::npos) {
          stuck = stuck.value_or(std::pair(Side{ours.trace, op}, other->trace));
          break;
        }
      }
    }
  }
  if (!stuck) {
    return std::nullopt;
  }
  return Disagreement{Kind::kCycle, stuck->first, {stuck->second, stands_at[stuck->second]}};
}

/// Tags may put messages in another order, so only their number and their sizes are compared.
std::optional<Disagreement> compare_messages(Schedule& sender, Schedule& receiver) {
  if (receiver.receives.contains(-1) || !sender.finished() || !receiver.finished()) {
    return std::nullopt;
  }
  std::vector<Id>& sent = sender.sends[receiver.trace->rank];
  std::vector<Id>& received = receiver.receives[sender.trace->rank];
  if (sent.size() > received.size()) {
    return Disagreement{Kind::kMissing, {sender.trace, sent[received.size()]}, {receiver.trace}};
  }
  if (received.size() > sent.size()) {
    return Disagreement{Kind::kMissing, {receiver.trace, received[sent.size()]}, {sender.trace}};
  }
  std::ranges::stable_sort(sent, {}, [&](Id op) { return sender.at(op).bytes; });
  std::ranges::stable_sort(received, {}, [&](Id op) { return receiver.at(op).bytes; });
  const bool pickled =
      std::ranges::any_of(sent, [&](Id op) { return sender.at(op).dtype == "u8"; });
  for (std::size_t index = 0; index < sent.size() && !pickled; ++index) {
    if (sender.at(sent[index]).bytes != receiver.at(received[index]).bytes) {
      return Disagreement{
          Kind::kPayload, {sender.trace, sent[index]}, {receiver.trace, received[index]}};
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<Disagreement> find_disagreements(const std::vector<const Trace*>& ranks,
                                             const Sources& sources) {
  std::map<std::vector<int>, int> numbers;
  std::vector<Schedule> schedules;
  for (const Trace* trace : ranks) {
    schedules.push_back(schedule_of(*trace, numbers));
  }
  std::set<std::pair<std::size_t, std::size_t>> pairs;
  for (const auto& [members, number] : numbers) {
    std::optional<std::size_t> first;
    for (std::size_t index = 0; index < ranks.size(); ++index) {
      if (std::ranges::count(members, ranks[index]->rank) > 0) {
        first = first.value_or(index);
        pairs.emplace(*first, index);
      }
    }
  }
  std::vector<Disagreement> found;
  const auto keep = [&](const std::optional<Disagreement>& disagreement) {
    if (disagreement) {
      found.push_back(*disagreement);
    }
  };
  for (const auto& [first, second] : pairs) {
    if (first != second) {
      const auto disagreement = compare_collectives(schedules[first], schedules[second]);
      keep(disagreement ? disagreement
                        : compare_loops(schedules[first], schedules[second], sources));
    }
  }
  keep(find_cycle(schedules, sources));
  for (Schedule& sender : schedules) {
    for (Schedule& receiver : schedules) {
      keep(compare_messages(sender, receiver));
    }
  }
  return found;
}

}  // namespace shardlens
