#include "server/analysis/hangs/reservations.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/variance/explanation.h"

namespace shardlens {
namespace {

using Side = Disagreement::Side;

/// The made-up numbers that Python read, by the place that read them.
std::map<Location, std::vector<const Fact*>> made_up_reads(const Trace& trace) {
  std::map<Location, std::vector<const Fact*>> reads;
  for (const Fact& fact : trace.facts) {
    if (fact.kind == "made_up_read" && fact.op != kNone) {
      reads[location_of_op(trace, fact.op)].push_back(&fact);
    }
  }
  return reads;
}

Id end_of(const Side& side) {
  return side.op == kNone ? static_cast<Id>(side.trace->ops.size()) : side.op;
}

/// Whether the value that `op` read decides a branch, in its function or in one that it returns to.
bool steers(const Trace& trace, Id op, const Sources& sources) {
  for (Id frame = trace.contexts[trace.ops[op].context].frame; frame != kNone;
       frame = trace.frames[frame].caller) {
    const Location place = trace.location_of_frame(frame);
    if (sources.steers_control(place)) {
      return true;
    }
    if (!sources.is_returned(place)) {
      break;
    }
  }
  return false;
}

/// Whether the rank branched on made-up numbers of which the other rank did not have the same.
bool branched_on_made_up_numbers(const Side& side, const Trace& other, const Sources& sources) {
  auto theirs = made_up_reads(other);
  for (const auto& [place, ours] : made_up_reads(*side.trace)) {
    const auto hash = [](const Fact* read) { return read->text("hash"); };
    const auto read = std::ranges::mismatch(ours, theirs[place], {}, hash, hash).in1;
    if (read != ours.end() && (*read)->op < end_of(side) &&
        steers(*side.trace, (*read)->op, sources)) {
      return true;
    }
  }
  return false;
}

/// Whether the call stands under a condition on the rank that has no `else`. Ranks then part
/// whenever it is reached, whatever numbers lead there.
bool is_for_some_ranks(const Side& side, const Sources& sources) {
  const Trace& trace = *side.trace;
  for (Id frame = trace.contexts[trace.ops[side.op].context].frame; frame != kNone;
       frame = trace.frames[frame].caller) {
    for (auto node = sources.node(trace.location_of_frame(frame)); node; node = node.parent()) {
      const syntax::Node branch = node.parent();
      if (branch.field("consequence") == node && !branch.field("alternative") &&
          branch.field("condition").text().find("rank") != std::string_view::npos) {
        return true;
      }
    }
  }
  return false;
}

/// Whether made-up integers or masks may have decided a size or a root.
bool sized_by_made_up_numbers(const Side& side) {
  const Trace& trace = *side.trace;
  const auto reads_integers = [&](const Fact& fact) {
    return fact.kind == "made_up_read" && fact.op != kNone && fact.op < end_of(side) &&
           std::ranges::any_of(
               trace.inputs(trace.ops[fact.op]),
               [&](Id value) { return trace.type_of(value).dtype.starts_with('i'); });
  };
  const auto selects = [&](const Op& op) {
    if (op.input_count == 0 || !trace.values[trace.inputs(op).back()].made_up) {
      return false;
    }
    const std::string& name = trace.calls[op.call].name;
    return name.starts_with("aten.nonzero") || name.starts_with("aten.masked_select") ||
           name.find("unique") != std::string::npos ||
           (name.starts_with("aten.index.") &&
            trace.type_of(trace.inputs(op).back()).dtype == "b8");
  };
  return std::ranges::any_of(trace.facts, reads_integers) ||
         std::any_of(trace.ops.begin(), trace.ops.begin() + end_of(side), selects);
}

/// Without those that had no iteration left.
std::set<Location> loops_left(const Trace& trace) {
  std::set<Location> loops;
  for (const Fact& fact : trace.facts) {
    if (fact.kind == "loop_left" && fact.number("iterations") != fact.number("length")) {
      loops.insert(trace.location_of_frame(fact.frame));
    }
  }
  return loops;
}

/// Whether the rank had begun a `recv` from any of several ranks.
bool chose_a_sender(const Side& side) {
  const Trace& trace = *side.trace;
  return std::ranges::any_of(trace.waits, [&](const Wait& wait) {
    const Collective& call = *trace.calls[trace.ops[wait.op].call].collective;
    return wait.op <= end_of(side) && call.kind == CollectiveKind::kRecv && call.peer < 0 &&
           trace.groups[call.group].ranks.size() > 2;
  });
}

}  // namespace

std::string reservation(const Disagreement& found, const Sources& sources) {
  using enum Disagreement::Kind;
  const bool about_numbers = found.kind == kPayload || found.kind == kSplits || found.kind == kRoot;
  const bool branched = branched_on_made_up_numbers(found.first, *found.second.trace, sources) ||
                        branched_on_made_up_numbers(found.second, *found.first.trace, sources);
  if ((branched && !is_for_some_ranks(found.first, sources)) ||
      (about_numbers &&
       (sized_by_made_up_numbers(found.first) || sized_by_made_up_numbers(found.second)))) {
    return "the script had acted on numbers that the simulation makes up, so real ranks may agree";
  }
  // A rank that left a loop early lacks calls that its later iterations would have made.
  if (!std::ranges::includes(loops_left(*found.first.trace), loops_left(*found.second.trace))) {
    return fmt::format("the simulation left a loop early on rank {}, so real ranks may agree",
                       found.second.trace->rank);
  }
  if (found.kind == kCycle && (chose_a_sender(found.first) || chose_a_sender(found.second) ||
                               std::ranges::any_of(found.others, chose_a_sender))) {
    return "a `recv` from any rank was given one sender, and real ranks may get past with another";
  }
  return {};
}

}  // namespace shardlens
