#include <algorithm>
#include <set>
#include <string>
#include <utility>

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

/// Whether made-up numbers may have decided what the rank did up to `end`: for `sizes`, as integers
/// or through a mask, and otherwise in a condition.
bool follows_made_up_numbers(const Trace& trace, Id end, bool sizes, const Sources& sources) {
  std::set<Id> asked;
  for (Id id = 0; id < end; ++id) {
    const Op& op = trace.ops[id];
    const Call& call = trace.calls[op.call];
    if (op.input_count == 0 || !trace.values[trace.inputs(op).back()].stand_in) {
      continue;
    }
    const std::string& dtype = trace.type_of(trace.inputs(op).back()).dtype;
    const bool reads = call.kind == Call::Kind::kRead;
    if (sizes && ((reads && dtype.starts_with('i')) || call.name.starts_with("aten.nonzero") ||
                  call.name.starts_with("aten.masked_select") ||
                  call.name.find("unique") != std::string::npos ||
                  (call.name.starts_with("aten.index.") && dtype == "b8"))) {
      return true;
    }
    if (reads && asked.insert(trace.contexts[op.context].frame).second &&
        sources.steers_control(trace.location_of(op))) {
      return true;
    }
  }
  return false;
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
  for (const Side& side : {found.first, found.second}) {
    const Id end = side.op == kNone ? static_cast<Id>(side.trace->ops.size()) : side.op;
    if (follows_made_up_numbers(*side.trace, end, found.kind == Disagreement::Kind::kPayload,
                                sources)) {
      return "the script had acted on numbers that the simulation makes up, so real ranks may "
             "agree";
    }
  }
  // A rank that left a loop early lacks calls that its later iterations would have made.
  const std::set<Location> ours = loops_left(*found.first.trace);
  const std::set<Location> theirs = loops_left(*found.second.trace);
  if (!ours.empty() && !theirs.empty() && !std::ranges::includes(ours, theirs) &&
      !std::ranges::includes(theirs, ours)) {
    return "the simulation left different loops early on these ranks, so real ranks may agree";
  }
  return {};
}

void find_collective_mismatch(const Evidence& evidence, Findings& findings) {
  std::set<Location> reported;
  for (const Disagreement& found : find_disagreements(evidence.ranks())) {
    const Trace& trace = *found.first.trace;
    if (!reported.insert(place_of(found.first)).second) {
      continue;
    }
    const int other = found.second.trace->rank;
    const bool hangs =
        found.kind == Disagreement::Kind::kMissing || found.kind == Disagreement::Kind::kOperation;
    Diagnostic diagnostic{
        .severity = Severity::kError,
        .message = headline(found),
        .location = place_of(found.first),
        .label = hangs ? fmt::format("rank {} stands here", trace.rank)
                       : "this hangs, crashes or mixes up data",
        .help = {hangs ? "call it on every rank of the group, and make only the use of its result "
                         "depend on the rank"
                       : "pass the same on every rank; pad tensors to a common size"},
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
