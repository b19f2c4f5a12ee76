#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/evidence.h"
#include "server/analysis/hangs/disagreements.h"
#include "server/analysis/hangs/lanes.h"
#include "server/analysis/hangs/meetings.h"
#include "server/analysis/hangs/reservations.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/validation/run_failure.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

using hangs::collective_of;
using hangs::place_of;
using hangs::Side;
using hangs::spell_call;
using hangs::spell_stand;

constexpr std::size_t kStandsShown = 8;

std::string contrast_splits(const Disagreement& found) {
  const Collective& sender = collective_of(found.first);
  const Group& group = found.first.trace->groups[sender.group];
  const int from = found.first.trace->rank;
  const int to = found.second.trace->rank;
  return fmt::format("in {}, rank {} sends {} B to rank {}, which expects {} B",
                     spell_call(found.first), from, sender.sent[hangs::position_in(group, to)], to,
                     collective_of(found.second).received[hangs::position_in(group, from)]);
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
    const bool receives = hangs::is_message(collective_of(found.first));
    return fmt::format(
        "rank {} calls {} with {}, but rank {} {}with {}", rank, call, ours, other,
        receives ? fmt::format("calls {} ", spell(collective_of(found.second).kind)) : "", theirs);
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
    case Disagreement::Kind::kSplits:
      return contrast_splits(found);
    case Disagreement::Kind::kTag:
      return fmt::format(
          "NCCL ignores tags, so rank {}'s send with tag {} lands in rank {}'s recv with tag {}",
          rank, collective_of(found.first).tag, other, collective_of(found.second).tag);
    case Disagreement::Kind::kReduction:
      return contrast(collective_of(found.first).reduce, collective_of(found.second).reduce);
    case Disagreement::Kind::kRoot:
      return contrast(fmt::format("root {}", collective_of(found.first).peer),
                      fmt::format("root {}", collective_of(found.second).peer));
  }
  return {};
}

std::string way_out(const Disagreement& found) {
  const bool message = hangs::is_message(collective_of(found.first));
  switch (found.kind) {
    case Disagreement::Kind::kMissing:
    case Disagreement::Kind::kOperation:
      return message ? "give each `send` a `recv` on the other rank"
                     : "call it on every rank of the group, in the same order, and make only the "
                       "use of its result depend on the rank";
    case Disagreement::Kind::kRepeats:
      return "give every rank the same number of batches, as `DistributedSampler` does";
    case Disagreement::Kind::kCycle:
      return message && hangs::is_message(collective_of(found.second))
                 ? "let one side send first and the other receive first, or use `batch_isend_irecv`"
                 : "make these calls on every rank that takes part, and in the same order";
    case Disagreement::Kind::kSplits:
      return "exchange the counts with an all-to-all first, and pass those that arrive as "
             "`output_split_sizes`";
    case Disagreement::Kind::kTag:
      return "post the receives in the order of the sends";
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

/// What makes two calls that look alike miss each other.
std::string hidden_cause(const Disagreement& found) {
  if (found.kind != Disagreement::Kind::kCycle) {
    return {};
  }
  const Collective& ours = collective_of(found.first);
  const Collective& theirs = collective_of(found.second);
  const Group& our_group = found.first.trace->groups[ours.group];
  const Group& their_group = found.second.trace->groups[theirs.group];
  if (our_group.ranks == their_group.ranks && our_group.key != their_group.key) {
    return "these are two groups of the same ranks; groups are told apart by the order of the "
           "calls of `new_group`, which every rank must make, member or not";
  }
  return ours.nccl && ours.kind == CollectiveKind::kSend
             ? "NCCL may buffer a small message, but a send can always wait for its recv"
             : "";
}

void show_other_ranks(Diagnostic& diagnostic, const Disagreement& found) {
  std::map<std::pair<Location, std::string>, std::vector<int>> stands;
  for (const Side& side : found.others) {
    if (stands.size() < kStandsShown || stands.contains({place_of(side), spell_stand(side)})) {
      stands[{place_of(side), spell_stand(side)}].push_back(side.trace->rank);
    }
  }
  for (const auto& [stand, ranks] : stands) {
    const std::string who = ranks.size() == 1
                                ? fmt::format("rank {} stands", ranks[0])
                                : fmt::format("ranks {} stand", fmt::join(ranks, ", "));
    const std::size_t before = diagnostic.related.size();
    relate(diagnostic, stand.first, fmt::format("{} here, in {}", who, stand.second));
    if (diagnostic.related.size() == before) {
      diagnostic.notes.push_back(
          fmt::format("{} at line {}, in {}", who, stand.first.range.begin.line, stand.second));
    }
  }
}

void find_collective_mismatch(const Evidence& evidence, Findings& findings) {
  std::set<Location> reported;
  for (const Disagreement& found : find_disagreements(evidence.ranks(), evidence.sources())) {
    const Trace& trace = *found.first.trace;
    if (!reported.insert(place_of(found.first)).second) {
      continue;
    }
    const int other = found.second.trace->rank;
    const bool waits = found.kind <= Disagreement::Kind::kCycle;
    Diagnostic diagnostic{.severity = Severity::kError,
                          .message = headline(found),
                          .location = place_of(found.first),
                          .label = waits ? fmt::format("rank {} stands here", trace.rank)
                                         : "this hangs, crashes or mixes up data",
                          .help = {way_out(found)},
                          .ranks = {trace.rank, other},
                          .lanes = hangs::lanes_of(found)};
    if (found.second.op != kNone) {
      relate(diagnostic, place_of(found.second),
             fmt::format("rank {} stands here, in {}", other, spell_stand(found.second)));
    } else if (found.kind != Disagreement::Kind::kRepeats) {
      diagnostic.notes.push_back(fmt::format("rank {} goes on to the end of the script", other));
    }
    show_other_ranks(diagnostic, found);
    if (std::string cause = hidden_cause(found); !cause.empty()) {
      diagnostic.notes.push_back(std::move(cause));
    }
    relate_callers(diagnostic, trace, trace.contexts[trace.ops[found.first.op].context].frame);
    if (std::string doubt = reservation(found, evidence.sources()); !doubt.empty()) {
      diagnostic.severity = Severity::kNote;
      diagnostic.notes.push_back(std::move(doubt));
    }
    findings.push_back(std::move(diagnostic));
  }
  // With all numbers real, ranks can part where the recorded ones do not.
  const auto& validated = evidence.capture().validation;
  if (auto found = validated ? validation::mismatch_of(*validated) : std::nullopt) {
    const auto own = std::ranges::find(findings, found->location, &Diagnostic::location);
    if (own != findings.end()) {
      found->lanes = std::move(own->lanes);
      findings.erase(own);
    }
    findings.push_back(std::move(*found));
  }
}

}  // namespace

const Rule kCollectiveMismatch{
    .name = "collective-mismatch",
    .severity = Severity::kError,
    .summary = "ranks disagree on the order, kind, size or dtype of collectives: a hang or a crash",
    .explanation = R"(Every rank of a group must call the same collectives in the same order. The
usual cause is a call that communicates without looking like it, such as `full_tensor()` or a
forward pass, under `if rank == 0`. Others are sends, receives and collectives that
wait for each other, splits or dtypes that the two sides give differently, tags under NCCL, which
ignores them, and a training loop that is longer on some ranks. The finding shows where each rank
would stand under the rules of the script's backend.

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
