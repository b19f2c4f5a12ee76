#include <set>
#include <string>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/collectives.h"
#include "server/analysis/disagreements.h"
#include "server/analysis/evidence.h"
#include "server/analysis/reservations.h"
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

/// In bytes, where rounding would hide how it differs from `other`.
std::string spell_payload(const Collective& collective, const Collective& other) {
  std::string size = spell_bytes(collective.bytes);
  if (collective.bytes != other.bytes && size == spell_bytes(other.bytes)) {
    size = fmt::format("{} B", collective.bytes);
  }
  return fmt::format("{} of {}", size, collective.dtype);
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
    case Disagreement::Kind::kRepeats:
      return fmt::format(
          "rank {} goes through the loop around this {} {} times, but rank {} only {}", rank, call,
          found.first.repeats, other, found.second.repeats);
    case Disagreement::Kind::kPayload:
      return contrast(spell_payload(collective_of(found.first), collective_of(found.second)),
                      spell_payload(collective_of(found.second), collective_of(found.first)));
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
    case Disagreement::Kind::kRepeats:
      return "give every rank the same number of batches, as `DistributedSampler` does";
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
    } else if (found.kind != Disagreement::Kind::kRepeats) {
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
forward pass, under `if rank == 0`. Others are blocking sends and receives that wait
for each other, and a training loop that is longer on some ranks. The finding shows where each side
would stand.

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
