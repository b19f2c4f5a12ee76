#include "server/analysis/validation/whole_batch_run.h"

#include <set>
#include <string_view>
#include <utility>

namespace shardlens::validation {
namespace {

void append_entries(std::vector<Piece>& pieces, const std::vector<DataEntry>& entries) {
  for (const DataEntry& entry : entries) pieces.push_back(entry.piece);
}

}  // namespace

std::vector<Piece> pieces_of_step(const Dataflow& rank) {
  std::vector<Piece> pieces = pieces_of_parameters(rank);
  std::ranges::copy(losses_of(rank), std::back_inserter(pieces));
  return pieces;
}

WholeBatchRun run_on_whole_batch(const Ranks& ranks, Values& ours, const RunAlone& run_alone) {
  const std::shared_ptr<const Dataflow> as_written = run_alone({});
  std::vector<std::vector<DataEntry>> entries;
  std::set<std::string_view> expressions;
  std::vector<Piece> wanted;
  for (const Dataflow& rank : ranks) {
    std::ranges::copy(pieces_of_step(rank), std::back_inserter(wanted));
    append_entries(wanted, entries.emplace_back(data_entries_of(rank)));
    for (const DataEntry& entry : entries.back()) expressions.insert(entry.expression);
  }
  ours.execute(wanted);

  const auto examine = [&](const std::shared_ptr<const Dataflow>& alone) {
    const std::vector<DataEntry> own_entries = data_entries_at(*alone, expressions);
    std::vector<Piece> pieces = pieces_of_step(*alone);
    append_entries(pieces, own_entries);
    Values theirs = values_of(ours.backend(), *alone);
    theirs.execute(pieces);
    return WholeBatchRun{alone, theirs, pair_parameters(ranks, ours, *alone, theirs),
                         join_batches(ranks, entries, ours, *alone, own_entries, theirs)};
  };
  WholeBatchRun first = examine(as_written);
  if (first.parameters.given.empty() && first.batches.given.empty()) return first;
  first.values.release();

  WholeBatchRun second = examine(run_alone({first.batches.given, first.parameters.given}));
  if (!second.parameters.given.empty()) {
    throw Incomparable("it builds its model in another way once it has the ranks' data");
  }
  if (!second.batches.given.empty()) {
    throw Incomparable("it reads other data once it is given the ranks' batches");
  }
  second.parameters.is_guessed = first.parameters.is_guessed;
  if (!first.batches.unjoined) first.batches.unjoined = second.batches.unjoined;
  second.batches = std::move(first.batches);
  return second;
}

}  // namespace shardlens::validation
