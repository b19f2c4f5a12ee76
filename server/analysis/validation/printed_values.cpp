#include "server/analysis/validation/printed_values.h"

#include <algorithm>
#include <set>
#include <utility>

#include "server/analysis/validation/operators.h"

namespace shardlens::validation {
namespace {

struct Read {
  Id node = kNone;  ///< That made the value.
  Place place;
  Pieces pieces;
  Piece expected;
};

std::vector<Read> find_reads(const Alignment& alignment) {
  const Dataflow& rank = alignment.first();
  const Trace& trace = rank.trace();
  const std::vector<bool> derived = depends_on_parameters(rank);
  std::vector<Read> reads;
  std::set<Id> seen;
  for (Id id = 0; id < rank.recording().ops.end; id = trace.ops[id].end) {
    const Op& op = trace.ops[id];
    if (trace.calls[op.call].kind != Call::Kind::kRead || op.input_count != 1 ||
        !trace.contexts[op.context].agent.empty() || !rank.holds_numbers(trace.inputs(op)[0])) {
      continue;
    }
    const Piece piece = rank.piece({trace.inputs(op)[0], id});
    if (piece.origins.empty() || !is_floating(*piece.local)) continue;
    const Id node = piece.origins.back();
    for (const auto& [pieces, theirs] : alignment.outputs(node)) {
      if (derived[node] && first_piece(pieces).storage == piece.storage &&
          seen.insert(node).second) {
        reads.push_back({node, rank.place_of_context(op.context), pieces, theirs});
      }
    }
  }
  return reads;
}

/// The last reduction that the script makes by hand of a few numbers on the way; null if none.
const Collective* reduction_of(const Dataflow& rank, Id node) {
  constexpr std::int64_t kFew = 64;
  const auto is_large = [&rank](Id other) {
    return rank[other].outputs.empty() || rank[other].outputs.front().local->elements() > kFew;
  };
  const Collective* last = nullptr;
  for (const Id other : rank.ancestors({node}, is_large)) {
    if (rank[other].collective() != nullptr) last = rank[other].collective();
  }
  return last;
}

}  // namespace

void compare_printed_values(const Alignment& alignment, const Values& values,
                            const Batches& batches, const Sources& sources, Judgement& judgement) {
  const std::vector<Read> reads = find_reads(alignment);
  if (reads.empty()) return;
  std::vector<Piece> ours;
  std::vector<Piece> theirs;
  for (const Read& read : reads) {
    append_pieces(ours, read.pieces);
    theirs.push_back(read.expected);
  }
  Values found = values.fresh();
  found.execute(ours);
  Values expected = values_of(values.backend(), *alignment.reference);
  expected.execute(theirs);
  DisturbedRuns disturbed(values.backend(), *alignment.reference, theirs);

  const Dataflow& rank = alignment.first();
  std::set<std::string> told;
  for (const Read& read : reads) {
    if (!found.whole(read.pieces)) continue;
    const std::optional<Match> match =
        found.match(read.pieces, expected[read.expected], false, [&] {
          std::vector<Numbers> variants;
          for (const Values& run : disturbed.runs()) variants.push_back(run[read.expected]);
          return variants;
        });
    if (!match || match->comparison.outcome == Comparison::Outcome::kUndecided) continue;
    if (!match->comparison.differs()) {
      ++judgement.values;
      continue;
    }
    const double factor = ranks_factor(match->comparison, alignment.ranks.size());
    const Collective* reduction = reduction_of(rank, read.node);
    const bool adds =
        reduction != nullptr && (reduction->reduce == "sum" || reduction->reduce == "avg");
    const bool is_scaled_later =
        sources.may_be_divided(rank.trace().location_of_frame(read.place.frame));
    if (adds && !is_scaled_later && factor <= 1 && (factor != 0 || batches.count == 1)) {
      judgement.divergence = {"unsharded",
                              read.place,
                              match->rank(),
                              match->comparison,
                              "",
                              {{"reference", spell(ReferenceKind::kScript)},
                               {"subject", std::string("the value that is read here")},
                               {"cause", std::string("printed")}}};
      break;
    }
    if (!told.insert(read.place.line()).second) continue;
    const char* reason = "it is put together from the ranks' own results, which one rank has not";
    if (factor > 1) {
      reason = is_scaled_later ? "it is a sum over the ranks, which Python goes on to divide"
                               : "it is the sum over the ranks, where one device has their mean";
    }
    judgement.gaps.push_back(
        {"the value that is read", reason, read.place, factor <= 1 || is_scaled_later});
    judgement.is_final = true;
  }
  found.release();
  expected.release();
  disturbed.release();
}

}  // namespace shardlens::validation
