#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/collectives.h"
#include "server/analysis/disagreements.h"
#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/explanation.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

using Side = Disagreement::Side;

const Collective& collective_of(const Side& side) {
  return *side.trace->calls[side.trace->ops[side.op].call].collective;
}

Location place_of(const Side& side) { return location_of_op(*side.trace, side.op); }

std::string spell_call(const Side& side) {
  const CollectiveSummary call = summarize_collective(*side.trace, side.op);
  return fmt::format("{} on `{}`", spell(call.kind), call.axis);
}

std::string spell_payload(const Collective& collective) {
  return fmt::format("{} of {}", spell_bytes(collective.bytes), collective.dtype);
}

std::string headline(const Disagreement& found) {
  const int rank = found.first.trace->rank;
  const int other = found.second.trace->rank;
  const std::string call = spell_call(found.first);
  const auto contrast = [&](const std::string& ours, const std::string& theirs) {
    return fmt::format("rank {} calls {} with {}, but rank {} with {}", rank, call, ours, other,
                       theirs);
  };
  switch (found.kind) {
    case Disagreement::Kind::kMissing:
      return fmt::format("rank {} waits in {} for rank {}, which never calls it", rank, call,
                         other);
    case Disagreement::Kind::kOperation:
    case Disagreement::Kind::kCycle:
      return fmt::format("rank {} waits in {} while rank {} waits in {}", rank, call, other,
                         spell_call(found.second));
    case Disagreement::Kind::kPayload:
      return contrast(spell_payload(collective_of(found.first)),
                      spell_payload(collective_of(found.second)));
    case Disagreement::Kind::kReduction:
      return contrast(collective_of(found.first).reduce, collective_of(found.second).reduce);
    case Disagreement::Kind::kRoot:
      return contrast(fmt::format("root {}", collective_of(found.first).peer),
                      fmt::format("root {}", collective_of(found.second).peer));
  }
  return {};
}

std::string way_out(const Disagreement& found) {
  const CollectiveKind kind = collective_of(found.first).kind;
  const bool message = kind == CollectiveKind::kSend || kind == CollectiveKind::kRecv;
  switch (found.kind) {
    case Disagreement::Kind::kMissing:
    case Disagreement::Kind::kOperation:
      return message ? "give each `send` a `recv` on the other rank"
                     : "call it on every rank of the group, in the same order, and make only the "
                       "use of its result depend on the rank";
    case Disagreement::Kind::kCycle:
      return "let one side send first and the other receive first, or use `batch_isend_irecv`";
    case Disagreement::Kind::kPayload:
      return found.first.trace->ops[found.first.op].parent == kNone
                 ? "pass tensors of one size and dtype on every rank; pad them if need be"
                 : "for uneven shards, give `DTensor.from_local` the whole `shape` and `stride`";
    case Disagreement::Kind::kReduction:
    case Disagreement::Kind::kRoot:
      return "pass the same on every rank";
  }
  return {};
}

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
    if (op.input_count == 0 || !trace.values[trace.inputs(op).back()].stand_in) {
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

std::set<Location> loops_left(const Trace& trace) {
  std::set<Location> loops;
  for (const Fact& fact : trace.facts) {
    if (fact.kind == "loop_left") {
      loops.insert(trace.location_of_frame(fact.frame));
    }
  }
  return loops;
}

/// Why a real run may agree after all; empty when it will not.
std::string reservation(const Disagreement& found, const Sources& sources) {
  const bool about_numbers =
      found.kind == Disagreement::Kind::kPayload || found.kind == Disagreement::Kind::kRoot;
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
  return {};
}

void find_collective_mismatch(const Evidence& evidence, Findings& findings) {
  std::set<Location> reported;
  for (const Disagreement& found : find_disagreements(evidence.ranks(), evidence.sources())) {
    const Trace& trace = *found.first.trace;
    if (!reported.insert(place_of(found.first)).second) {
      continue;
    }
    const int other = found.second.trace->rank;
    const bool hangs = found.kind <= Disagreement::Kind::kCycle;
    Diagnostic diagnostic{.severity = Severity::kError,
                          .message = headline(found),
                          .location = place_of(found.first),
                          .label = hangs ? fmt::format("rank {} stands here", trace.rank)
                                         : "this hangs, crashes or mixes up data",
                          .help = {way_out(found)},
                          .ranks = {trace.rank, other}};
    if (found.second.op != kNone) {
      relate(diagnostic, place_of(found.second),
             fmt::format("rank {} stands here, in {}", other, spell_call(found.second)));
    } else {
      diagnostic.notes.push_back(fmt::format("rank {} goes on to the end of the script", other));
    }
    relate_callers(diagnostic, trace, trace.contexts[trace.ops[found.first.op].context].frame);
    if (std::string doubt = reservation(found, evidence.sources()); !doubt.empty()) {
      diagnostic.severity = Severity::kNote;
      diagnostic.notes.push_back(std::move(doubt));
    }
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kCollectiveMismatch{
    .name = "collective-mismatch",
    .severity = Severity::kError,
    .summary = "ranks disagree on the order, kind, size or dtype of collectives: a hang or a crash",
    .explanation = R"(Every rank of a group must call the same collectives in the same order. The
usual cause is a call that communicates without looking like it, such as `full_tensor()` or a
forward pass, under `if rank == 0`. The finding shows where each side would stand.

It is only a note when the ranks may have parted over numbers that the simulation makes up.)",
    .bad = R"py(
weight = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
if dist.get_rank() == 0:
    print(weight.full_tensor())
dist.barrier()
)py",
    .good = R"py(
weight = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
whole = weight.full_tensor()
if dist.get_rank() == 0:
    print(whole)
dist.barrier()
)py",
    .check = find_collective_mismatch,
};

}  // namespace shardlens::rules
