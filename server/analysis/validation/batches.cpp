#include "server/analysis/validation/batches.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>
#include <utility>

namespace shardlens::validation {
namespace {

using Kind = DataEntry::Kind;
/// An expression, whether it runs in backward, a micro-batch, and a position among such entries.
using Key = std::tuple<std::string_view, bool, int, int>;

std::map<Key, const DataEntry*> by_key(const std::vector<DataEntry>& entries, bool by_micro_batch) {
  std::map<Key, int> counts;
  std::map<Key, const DataEntry*> table;
  for (const DataEntry& entry : entries) {
    Key key{entry.expression, entry.place.phase == Phase::kBackward,
            by_micro_batch ? entry.micro_batch : 0, 0};
    const int position = counts[key]++;
    std::get<3>(key) = position;
    table.emplace(key, &entry);
  }
  return table;
}

/// One entry on the ranks that have it.
struct Input {
  std::map<int, const DataEntry*> on_ranks;
  std::map<int, int> first_equal;  ///< For each of them, the first with the same numbers.
  std::vector<int> distinct;
  const DataEntry* alone = nullptr;

  [[nodiscard]] const DataEntry& first() const { return *on_ranks.begin()->second; }
  [[nodiscard]] const Shape& shape() const { return first().piece.local->shape; }
  [[nodiscard]] bool is_scalar() const {
    return shape().empty() || (first().kind == Kind::kConstant && elements_of(shape()) == 1);
  }
  /// Along which the ranks' parts lie side by side.
  [[nodiscard]] int dim() const {
    const Shape& whole = alone != nullptr ? alone->piece.local->shape : shape();
    for (std::size_t dim = 1; dim < std::min(whole.size(), shape().size()); ++dim) {
      if (whole[dim] != shape()[dim]) return static_cast<int>(dim);
    }
    return 0;
  }
  /// A list of integers may as well be positions, unless the script gets it only to move it.
  [[nodiscard]] bool may_be_a_batch() const {
    const Trace& trace = *first().place.trace;
    const bool is_moved = trace.calls[trace.ops[first().op].call].name == "aten._to_copy.default";
    const bool is_list = !is_moved && first().kind == Kind::kConstant && shape().size() == 1 &&
                         !is_floating(*first().piece.local);
    return first().place.module == kNone && !is_scalar() && dim() == 0 && !is_list;
  }
};

class Joining {
 public:
  Joining(const Ranks& ranks, const Values& ours, const Dataflow& alone, const Values& theirs)
      : ranks_(ranks), ours_(ours), alone_(alone), theirs_(theirs) {}

  Batches join(const std::vector<std::vector<DataEntry>>& entries,
               const std::vector<DataEntry>& entries_alone) {
    const auto has_a_loss = [](const Dataflow& rank) { return !losses_of(rank).empty(); };
    if (std::ranges::any_of(ranks_, has_a_loss) && !std::ranges::all_of(ranks_, has_a_loss)) {
      return of_stages(entries, entries_alone);
    }
    std::map<Key, Input> inputs = inputs_of(entries, false);
    std::map<Key, const DataEntry*> alone = by_key(entries_alone, false);
    for (auto& [key, input] : inputs) {
      const auto at = [&key](const auto& each) {
        return std::get<0>(each.first) == std::get<0>(key) &&
               std::get<1>(each.first) == std::get<1>(key);
      };
      const bool corresponds =
          std::ranges::count_if(inputs, at) == std::ranges::count_if(alone, at);
      input.alone = corresponds ? alone.at(key) : nullptr;
    }
    tell_batches_apart(inputs);
    const std::size_t passes = losses_of(ranks_.front()).size();
    batches_.take_turns =
        batches_.count > 1 && passes > 0 && losses_of(alone_).size() == passes * batches_.count;
    if (batches_.take_turns) {
      alone = by_key(entries_alone, true);
      for (const auto& [key, input] : inputs_of(entries, true)) deal(key, input, alone);
      return std::move(batches_);
    }
    // What is the same on all ranks may follow how the batches were joined.
    for (const bool differs : {true, false}) {
      for (const auto& [key, input] : inputs) {
        if ((input.distinct.size() > 1) == differs) join(input);
      }
    }
    // Where all other data was the same without help, so is what all ranks have alike.
    for (const auto& [key, input] : inputs) {
      if (input.alone == nullptr && !input.is_scalar() &&
          (input.distinct.size() > 1 || !batches_.given.empty() || batches_.accounted.empty())) {
        leave(input);
      }
    }
    return std::move(batches_);
  }

 private:
  /// One stage uses the inputs and another the targets, so no order tells which is which.
  Batches of_stages(const std::vector<std::vector<DataEntry>>& entries,
                    const std::vector<DataEntry>& entries_alone) {
    for (const DataEntry& entry : entries | std::views::join) {
      if (std::ranges::none_of(entries_alone, [&](const DataEntry& other) {
            return other.expression == entry.expression && has_already(other, ours_[entry.piece]);
          })) {
        throw Incomparable("it has other data than the stages at " + entry.place.line());
      }
    }
    for (const DataEntry& entry : entries.front()) batches_.accounted.insert(entry.node);
    batches_.of_rank.assign(ranks_.size(), 0);
    return std::move(batches_);
  }

  [[nodiscard]] std::map<Key, Input> inputs_of(const std::vector<std::vector<DataEntry>>& entries,
                                               bool by_micro_batch) const {
    std::map<Key, Input> inputs;
    for (int rank = 0; const std::vector<DataEntry>& own : entries) {
      for (const auto& [key, entry] : by_key(own, by_micro_batch)) {
        inputs[key].on_ranks.emplace(rank, entry);
      }
      ++rank;
    }
    for (auto& [key, input] : inputs) {
      std::vector<int> holders;
      std::vector<Numbers> tensors;
      for (const auto& [rank, entry] : input.on_ranks) {
        holders.push_back(rank);
        tensors.push_back(ours_[entry->piece]);
      }
      for (std::size_t i = 0; const int first : ours_.backend().first_equals(tensors)) {
        input.first_equal[holders[i]] = holders[first];
        if (std::cmp_equal(first, i++)) input.distinct.push_back(holders[first]);
      }
    }
    return inputs;
  }

  /// A rank without data of its own goes with the one before it, from which it may get some.
  void tell_batches_apart(const std::map<Key, Input>& inputs) {
    batches_.of_rank.assign(ranks_.size(), 0);
    for (const auto& [key, input] : inputs) {
      if (!input.may_be_a_batch() || std::ssize(input.distinct) <= batches_.count) continue;
      batches_.count = static_cast<int>(input.distinct.size());
      for (int rank = 0, batch = 0; rank < std::ssize(ranks_); ++rank) {
        if (const auto own = input.first_equal.find(rank); own != input.first_equal.end()) {
          batch = static_cast<int>(std::ranges::find(input.distinct, own->second) -
                                   input.distinct.begin());
        }
        batches_.of_rank[rank] = batch;
      }
    }
  }

  /// A rank of each batch; none unless the input is the same on all ranks of a batch.
  [[nodiscard]] std::vector<int> one_of_each_batch(const Input& input) const {
    if (std::ssize(input.distinct) == batches_.count) return input.distinct;
    std::vector<int> chosen(batches_.count, -1);
    for (const auto& [rank, first] : input.first_equal) {
      int& own = chosen[batches_.of_rank[rank]];
      if (own >= 0 && own != first) return {};
      own = first;
    }
    return std::ranges::count(chosen, -1) == 0 ? chosen : std::vector<int>();
  }

  [[nodiscard]] std::optional<Numbers> side_by_side(const Input& input,
                                                    const std::vector<int>& holders) const {
    if (holders.empty()) return std::nullopt;
    Pieces pieces;
    for (const auto& [rank, entry] : input.on_ranks) pieces.emplace(rank, entry->piece);
    return ours_.whole(pieces, Sharding::plain(holders, Placement::Kind::kShard, input.dim()));
  }

  void join(const Input& input) {
    if (input.is_scalar()) return note_scalar(input);
    if (input.alone == nullptr) return;
    if (input.alone->piece.local->shape.size() != input.shape().size()) return leave(input);
    const Shape& wanted = input.alone->piece.local->shape;
    const bool is_same = input.distinct.size() == 1;
    std::optional<Numbers> whole = side_by_side(input, input.distinct);
    const std::optional<Numbers> rows = side_by_side(input, one_of_each_batch(input));
    if (whole && has_already(*input.alone, *whole) && !(is_same && is_per_sample(input))) {
      return account_for(input);
    }
    if (is_same) return join_equal(input, rows);

    const bool is_batch = input.dim() == 0 && rows && batches_.count > 1;
    if (is_batch) {
      whole = rows;
    } else if (!whole || whole->shape != wanted || input.first().kind == Kind::kConstant) {
      return leave(input);
    }
    if (is_batch && !has_already(*input.alone, *whole)) {
      batches_.are_joined = true;
      batches_.are_enlarged = batches_.are_enlarged || whole->shape.front() > wanted.front();
      row_counts_.insert(input.shape().front());
    }
    give(input, *input.alone, std::move(*whole));
  }

  /// A mask of ones is the same in all batches, and yet has a row for each sample.
  [[nodiscard]] bool is_per_sample(const Input& input) const {
    return input.dim() == 0 && input.first().place.module == kNone &&
           input.first().place.phase != Phase::kBackward &&
           row_counts_.contains(input.shape().front());
  }

  /// If the ranks all pick the same few of the samples, the comparison is to show that.
  void join_equal(const Input& input, const std::optional<Numbers>& rows) {
    const std::int64_t own = input.shape()[input.dim()];
    const std::int64_t wanted = input.alone->piece.local->shape[input.dim()];
    const bool draws = input.first().kind == Kind::kDraw;
    if (rows && (is_per_sample(input) || (draws && row_counts_.contains(own)))) {
      give(input, *input.alone, *rows);
    } else if (own >= wanted) {
      give(input, *input.alone, ours_[input.first().piece]);
    } else if (draws && own > 0 && wanted % own == 0) {
      const std::vector<int> copies(wanted / own, input.distinct.front());
      give(input, *input.alone, side_by_side(input, copies).value());
    }
  }

  /// A count that Python took of the script's own batch would not grow with the joined one.
  void note_scalar(const Input& input) {
    const DataEntry& entry = input.first();
    if (entry.place.phase == Phase::kOptimizer) return;
    const Dataflow& rank = ranks_[input.on_ranks.begin()->first];
    const Piece last = rank.piece({entry.piece.probe.value, rank.recording().ops.end});
    const bool is_summed = std::ranges::any_of(
        last.origins, [&rank](Id node) { return rank[node].collective() != nullptr; });
    if (entry.kind == Kind::kDraw && input.distinct.size() == 1 && input.alone != nullptr) {
      give(input, *input.alone, ours_[entry.piece]);
    } else if (is_summed ? batches_.are_joined
                         : input.distinct.size() > 1 && entry.kind != Kind::kConstant) {
      leave(input);
    }
  }

  void deal(const Key& key, const Input& input, const std::map<Key, const DataEntry*>& alone) {
    if (input.is_scalar()) return;
    const std::vector<int> holders = one_of_each_batch(input);
    if (holders.empty()) return leave(input);
    for (int batch = 0; batch < batches_.count; ++batch) {
      Key turn = key;
      std::get<2>(turn) = (std::get<2>(key) * batches_.count) + batch;
      if (const auto found = alone.find(turn); found != alone.end()) {
        give(input, *found->second, ours_[input.on_ranks.at(holders[batch])->piece]);
      } else if (batch == 0 || input.distinct.size() > 1) {
        leave(input);
      }
    }
  }

  [[nodiscard]] bool has_already(const DataEntry& alone, const Numbers& numbers) const {
    return alone.piece.local->shape == numbers.shape &&
           ours_.backend().distinct({numbers, theirs_[alone.piece]}).size() == 1;
  }

  void give(const Input& input, const DataEntry& alone, Numbers numbers) {
    account_for(input);
    if (has_already(alone, numbers)) return;
    const Trace& trace = alone_.trace();
    const auto place_of = [&trace](const Op& op) {
      return std::pair<const std::string&, Id>(trace.calls[op.call].name,
                                               trace.contexts[op.context].frame);
    };
    const auto place = place_of(trace.ops[alone.op]);
    const auto earlier = std::count_if(
        trace.ops.begin(), trace.ops.begin() + alone.op,
        [&](const Op& op) { return op.parent == kNone && !op.compound && place_of(op) == place; });
    batches_.given.push_back(
        {place.first, place.second, static_cast<int>(earlier), alone.output, std::move(numbers)});
  }

  void account_for(const Input& input) {
    if (input.on_ranks.contains(0)) batches_.accounted.insert(input.first().node);
  }

  void leave(const Input& input) {
    if (!batches_.unjoined) batches_.unjoined = input.first().place;
  }

  const Ranks& ranks_;
  const Values& ours_;
  const Dataflow& alone_;
  const Values& theirs_;
  Batches batches_;
  std::set<std::int64_t> row_counts_;  ///< On a rank, of the batches that were joined.
};

}  // namespace

Batches join_batches(const Ranks& ranks, const std::vector<std::vector<DataEntry>>& entries,
                     const Values& ours, const Dataflow& alone,
                     const std::vector<DataEntry>& entries_alone, const Values& theirs) {
  return Joining(ranks, ours, alone, theirs).join(entries, entries_alone);
}

}  // namespace shardlens::validation
