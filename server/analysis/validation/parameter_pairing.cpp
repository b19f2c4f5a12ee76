#include "server/analysis/validation/parameter_pairing.h"

#include <algorithm>
#include <optional>

#include <fmt/format.h>

namespace shardlens::validation {
namespace {

using Part = Counterparts::Part;
using Copy = Counterparts::Copy;
using Parts = std::vector<Part>;

/// The op after the last one that wrote to a tensor before a moment.
Id written_before(const Dataflow& rank, const Piece& piece) {
  Id before = rank.trace().storages[piece.storage].before;
  for (const Id node : rank.ancestors(piece.origins, [&](Id other) {
         return std::ranges::count(rank[other].outputs, piece.storage, &Piece::storage) == 0;
       })) {
    const Call* call = rank[node].call;
    if (call != nullptr && call->kind != Call::Kind::kView) {
      before = std::max(before, rank.trace().ops[rank[node].op].end);
    }
  }
  return before;
}

/// Pairs the parameters of one kind.
class Pairing {
 public:
  Pairing(const Ranks& ranks, const Values& ours, const Dataflow& alone, const Values& theirs,
          Parameter::Kind kind, const std::deque<Parameter>& further = {})
      : ours_(ours), theirs_(theirs), backend_(ours.backend()), alone_(list(alone, kind)) {
    for (const Parameter& each : further) {
      if (each.kind == kind) alone_.push_back({&alone, &each});
    }
    for (const Dataflow& rank : ranks) ranks_.push_back(list(rank, kind));
    by_position_ = std::ranges::all_of(
        ranks_, [this](const Parts& own) { return own.size() == alone_.size(); });
  }

  /// Where the script starts from the same numbers on one rank, those show what belongs together.
  [[nodiscard]] std::optional<std::vector<Counterparts>> by_values() const {
    for (const bool pools_shards : {false, true}) {
      std::vector<Counterparts> pairs;
      Counterparts pool{.is_pooled = true};
      bool has_shards = false;
      for (std::size_t index = 0; index < alone_.size(); ++index) {
        std::optional<Counterparts> pair = by_shape(index);
        const bool is_cut = pair && is_cut_by_hand(*pair);
        if (pair && !(is_cut && pools_shards) && starts_alike(*pair) && is_certain(*pair)) {
          pairs.push_back(std::move(*pair));
          has_shards = has_shards || is_cut;
        } else {
          pool.alone.push_back(alone_[index]);
        }
      }
      // A bias of zeros fits any order, so it goes with the weights that fit none.
      if (has_shards && !pool.alone.empty()) continue;
      pool.copies = copies_of_the_rest(pairs);
      if (pool.alone.empty() && pool.copies.empty()) return pairs;
      if (pool.alone.empty() || pool.copies.empty() || !starts_alike(pool)) return std::nullopt;
      pairs.push_back(std::move(pool));
      return pairs;
    }
    return std::nullopt;
  }

  /// Throws `Incomparable` unless every parameter finds its counterparts.
  void by_shapes(ParameterPairing& pairing) const {
    std::vector<Counterparts> pairs;
    for (std::size_t index = 0; index < alone_.size(); ++index) {
      std::optional<Counterparts> pair = by_shape(index);
      if (!pair || !give(*pair, pairing)) throw Incomparable(why_unpaired(index));
      pairs.push_back(std::move(*pair));
    }
    if (!copies_of_the_rest(pairs).empty()) throw Incomparable("it trains fewer parameters");
    std::ranges::move(pairs, std::back_inserter(pairing.pairs));
  }

  /// A table that the script computes is left to it, since the ranks' may be wrong.
  void give_fixed(ParameterPairing& pairing) const {
    for (std::size_t index = 0; index < alone_.size(); ++index) {
      if (!is_drawn_or_loaded(*alone_[index].rank, initial_piece(alone_[index]))) continue;
      if (const std::optional<Counterparts> pair = by_shape(index)) give(*pair, pairing);
    }
  }

 private:
  static Parts list(const Dataflow& rank, Parameter::Kind kind) {
    Parts parts;
    for (const Parameter* parameter : parameters_of(rank)) {
      if (parameter->kind == kind) parts.push_back({&rank, parameter});
    }
    return parts;
  }

  [[nodiscard]] std::string why_unpaired(std::size_t index) const {
    const std::string name = spell_parameter(*alone_[index].rank, *alone_[index].parameter);
    const TensorType& whole = *initial_piece(alone_[index]).local;
    const auto is_whole = [&](const Part& part) {
      const TensorType& own = *initial_piece(part).local;
      return own.shape == whole.shape && own.dtype == whole.dtype;
    };
    if (by_position_ && std::ranges::all_of(candidates(index), is_whole)) {
      return fmt::format(
          "each rank holds all of {}, but they start with different values; if they are replicas, "
          "seed them alike or broadcast it",
          name);
    }
    return fmt::format("what the ranks hold of {} does not make up the one that it has there",
                       name);
  }

  static bool is_cut_by_hand(const Counterparts& pair) {
    const Copy& copy = pair.copies.front();
    return !copy.axes.empty() && copy.axes.front().kind == Placement::Kind::kShard;
  }

  [[nodiscard]] bool are_equal(const Counterparts& pair, const Aspect& aspect) const {
    std::vector<Numbers> copies;
    for (const Copy& copy : pair.copies) copies.push_back(pair.of_copy(copy, aspect, ours_, ours_));
    return copies.size() == 1 || backend_.distinct(copies).size() == 1;
  }

  [[nodiscard]] bool has_equal_gradients(const Counterparts& pair) const {
    return pair.updates() > 0 && are_equal(pair, gradient_in(0));
  }

  [[nodiscard]] bool starts_alike(const Counterparts& pair) const {
    std::vector<Numbers> all = {pair.expected(initial_value, theirs_, theirs_)};
    for (const Copy& copy : pair.copies) {
      all.push_back(pair.of_copy(copy, initial_value, ours_, ours_));
    }
    return backend_.distinct(all).size() == 1;
  }

  /// Stages and experts may each count their layers from 0, and a norm's weights are all ones.
  [[nodiscard]] bool is_certain(const Counterparts& pair) const {
    const Part& own = pair.alone.front();
    return is_drawn_or_loaded(*own.rank, initial_piece(own)) ||
           (by_position_ && (is_cut_by_hand(pair) || !has_stages(pair))) ||
           (pair.copies.size() > 1 && has_equal_gradients(pair));
  }

  static bool has_stages(const Counterparts& pair) {
    const Parameter& first = *pair.copies.front().parts.front().parameter;
    return std::ranges::any_of(pair.copies, [&](const Copy& copy) {
      return copy.parts.front().parameter->name != first.name;
    });
  }

  [[nodiscard]] Parts candidates(std::size_t index) const {
    const std::string& name = alone_[index].parameter->name;
    Parts found;
    for (const Parts& own : ranks_) {
      for (std::size_t position = 0; position < own.size(); ++position) {
        if (by_position_ ? position == index
                         : !name.empty() && own[position].parameter->name == name) {
          found.push_back(own[position]);
        }
      }
    }
    return found;
  }

  [[nodiscard]] std::optional<Counterparts> by_shape(std::size_t index) const {
    const Parts parts = candidates(index);
    const TensorType& whole = *initial_piece(alone_[index]).local;
    if (parts.empty() || initial_piece(parts.front()).local->dtype != whole.dtype) return {};
    Counterparts pair{.alone = {alone_[index]}};
    if (initial_piece(parts.front()).sharding != nullptr) {
      pair.copies = copies_of_dtensors(parts, whole.shape);
      return pair.copies.empty() ? std::nullopt : std::optional(pair);
    }
    std::optional<Counterparts> fitting;
    const auto count = static_cast<int>(parts.size());
    for (int size = 1; size <= count; ++size) {
      for (int stride = 1; stride <= (size > 1 ? count / size : 1); ++stride) {
        pair.copies = copies_of_shards(parts, whole.shape, size, stride);
        if (pair.copies.empty() || !are_equal(pair, initial_value)) continue;
        if (size == 1 || size == count || has_equal_gradients(pair)) return pair;
        if (!fitting) fitting = pair;
      }
    }
    return fitting;
  }

  static std::vector<Copy> copies_of_dtensors(const Parts& parts, const Shape& shape) {
    std::vector<Copy> copies;
    for (const Part& first : parts) {
      const Sharding* sharding = initial_piece(first).sharding;
      if (sharding == nullptr || sharding->shape != shape) return {};
      if (sharding->ranks.front() != first.rank->rank()) continue;
      Copy& copy = copies.emplace_back();
      for (const int rank : sharding->ranks) {
        const auto part =
            std::ranges::find(parts, rank, [](const Part& each) { return each.rank->rank(); });
        if (part == parts.end()) return {};
        copy.parts.push_back(*part);
      }
    }
    return copies;
  }

  /// Each copy has `size` shards, on every `stride`th rank. None if they do not fit `shape`.
  static std::vector<Copy> copies_of_shards(const Parts& parts, const Shape& shape, int size,
                                            int stride) {
    const auto count = static_cast<int>(parts.size());
    if (count % (size * stride) != 0) return {};
    const Shape& own = initial_piece(parts.front()).local->shape;
    const auto dim = static_cast<int>(std::ranges::mismatch(own, shape).in1 - own.begin());
    const Axis axis{size > 1 ? Placement::Kind::kShard : Placement::Kind::kReplicate, size,
                    size > 1 ? dim : 0};
    std::vector<Copy> copies;
    for (int first = 0; first < count; ++first) {
      if (first / stride % size != 0) continue;
      Copy& copy = copies.emplace_back(Copy{.axes = {axis}});
      std::vector<Shape> shapes;
      for (int shard = 0; shard < size; ++shard) {
        copy.parts.push_back(parts[first + (shard * stride)]);
        shapes.push_back(initial_piece(copy.parts.back()).local->shape);
      }
      if (assembled_shape(copy.axes, shapes) != shape) return {};
    }
    return copies;
  }

  /// Ranks whose remaining parameters start equal are taken for replicas.
  [[nodiscard]] std::vector<Copy> copies_of_the_rest(const std::vector<Counterparts>& pairs) const {
    std::set<const Parameter*> taken;
    for (const Counterparts& pair : pairs) {
      for (const Copy& copy : pair.copies) {
        for (const Part& part : copy.parts) taken.insert(part.parameter);
      }
    }
    std::vector<Parts> rests;
    std::vector<Numbers> contents;
    for (Parts own : ranks_) {
      std::erase_if(own, [&](const Part& part) { return taken.contains(part.parameter); });
      if (elements_in(own) == 0) continue;
      contents.push_back(pool_of(own, initial_value, ours_, ours_, elements_in(own)));
      rests.push_back(std::move(own));
    }
    std::map<int, std::vector<const Parts*>> replicas;
    std::size_t most = 0;
    for (std::size_t i = 0; const int first : backend_.first_equals(contents)) {
      replicas[first].push_back(&rests[i++]);
      most = std::max(most, replicas[first].size());
    }
    std::vector<Copy> copies(most);
    for (std::size_t index = 0; index < most; ++index) {
      for (const auto& [first, equal] : replicas) {
        std::ranges::copy(*equal[index % equal.size()], std::back_inserter(copies[index].parts));
      }
    }
    return copies;
  }

  /// False if the ranks' copies differ, so that there is no one value to give.
  bool give(const Counterparts& pair, ParameterPairing& pairing) const {
    if (starts_alike(pair)) return true;
    if (!are_equal(pair, initial_value)) return false;
    const Dataflow& alone = *pair.alone.front().rank;
    const Piece piece = initial_piece(pair.alone.front());
    pairing.given.push_back({written_before(alone, piece), piece.storage,
                             alone.trace().values[piece.probe.value].offset, piece.local->strides,
                             pair.of_copy(pair.copies.front(), initial_value, ours_, ours_)});
    pairing.is_guessed = pairing.is_guessed || is_cut_by_hand(pair);
    return true;
  }

  const Values& ours_;
  const Values& theirs_;
  Backend& backend_;
  Parts alone_;
  std::vector<Parts> ranks_;
  bool by_position_ = false;
};

}  // namespace

ParameterPairing pair_parameters(const Ranks& ranks, const Values& ours, const Dataflow& alone,
                                 const Values& theirs) {
  ParameterPairing pairing;
  std::set<std::string_view> unheld;
  for (const Dataflow& rank : ranks) {
    for (const Parameter* each : parameters_of(rank)) {
      if (each->kind == Parameter::Kind::kTrainable) unheld.insert(each->name);
    }
  }
  for (const Parameter* each : parameters_of(alone)) {
    if (each->kind == Parameter::Kind::kHeld && !each->name.empty() &&
        unheld.contains(each->name) && !each->updates.empty()) {
      const Update whole{.context = each->updates.back().context,
                         .result = each->updates.back().result};
      pairing.whole_runs->push_back(
          {Parameter::Kind::kTrainable, each->name, each->initial, {whole}});
    }
  }
  for (const Parameter::Kind kind : {Parameter::Kind::kHeld, Parameter::Kind::kTrainable}) {
    const Pairing of_kind(ranks, ours, alone, theirs, kind, *pairing.whole_runs);
    if (auto pairs = of_kind.by_values()) {
      std::ranges::move(*pairs, std::back_inserter(pairing.pairs));
    } else {
      of_kind.by_shapes(pairing);
    }
  }
  Pairing(ranks, ours, alone, theirs, Parameter::Kind::kFixed).give_fixed(pairing);
  return pairing;
}

}  // namespace shardlens::validation
