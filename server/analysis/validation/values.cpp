#include "server/analysis/validation/values.h"

#include <algorithm>
#include <utility>

namespace shardlens::validation {

Values::Values(Backend& backend, std::vector<int> programs, Precision precision)
    : backend_(&backend), programs_(std::move(programs)), precision_(precision) {}

Executed Values::execute(const std::vector<Piece>& pieces, Execution::Mode mode,
                         const std::vector<Check>& checks) {
  std::map<Probe, Numbers> wanted;
  Execution execution{programs_, mode, {}, checks};
  for (const Piece& piece : pieces) {
    const Numbers numbers{.shape = piece.local->shape, .index = static_cast<int>(wanted.size())};
    if (wanted.emplace(piece.probe, numbers).second) execution.kept.push_back(piece.probe);
  }
  Executed executed = backend_->execute(execution);
  batches_.push_back(executed.batch);
  for (auto& [probe, numbers] : wanted) numbers.batch = executed.batch;
  kept_.merge(wanted);
  return executed;
}

void Values::release() {
  for (const int batch : std::exchange(batches_, {})) backend_->release(batch);
  kept_.clear();
}

const Numbers& Values::operator[](const Piece& piece) const { return kept_.at(piece.probe); }

std::optional<Numbers> Values::whole(const Pieces& pieces, const Sharding& sharding) const {
  Numbers numbers{.kind = Numbers::Kind::kAssembled, .axes = sharding.axes};
  std::vector<Shape> shapes;
  for (const int rank : sharding.ranks) {
    if (!pieces.contains(rank)) return std::nullopt;
    numbers.parts.push_back((*this)[pieces.at(rank)]);
    shapes.push_back(numbers.parts.back().shape);
  }
  std::optional<Shape> shape = assembled_shape(sharding.axes, shapes);
  if (!shape) return std::nullopt;
  numbers.shape = std::move(*shape);
  const bool has_replicas = std::ranges::any_of(sharding.axes, [](const Axis& axis) {
    return axis.kind == Placement::Kind::kReplicate && axis.size > 1;
  });
  if (has_replicas && !backend_->replicas_agree(numbers)) return std::nullopt;
  return numbers;
}

std::optional<Numbers> Values::whole(const Pieces& pieces) const {
  if (const Sharding* own = first_piece(pieces).sharding) return whole(pieces, *own);
  return whole(pieces, Sharding::plain(ranks_of(pieces), Placement::Kind::kReplicate));
}

bool Values::same_everywhere(const Pieces& pieces) const {
  return whole(pieces, Sharding::plain(ranks_of(pieces), Placement::Kind::kReplicate)).has_value();
}

std::optional<Match> Values::match(const Pieces& pieces, const Numbers& expected, bool sums,
                                   const std::function<std::vector<Numbers>()>& disturbed) const {
  const std::vector<Layout> candidates = layouts(pieces, expected.shape, sums);
  const auto best = [&](const std::vector<Numbers>& variants) {
    std::optional<Match> nearest;
    for (const Layout& layout : candidates) {
      std::optional<Match> found = worst(pieces, layout, expected, variants);
      if (found && (!nearest || found->comparison.error < nearest->comparison.error)) {
        nearest = std::move(found);
      }
    }
    return nearest;
  };
  std::optional<Match> found = best({});
  return found && found->comparison.differs() && disturbed ? best(disturbed()) : found;
}

std::optional<Match> Values::worst(const Pieces& pieces, const Layout& layout,
                                   const Numbers& expected,
                                   const std::vector<Numbers>& disturbed) const {
  std::optional<Match> furthest;
  for (const Sharding& sharding : layout) {
    const std::optional<Numbers> found = whole(pieces, sharding);
    if (!found || found->shape != expected.shape) return std::nullopt;
    Match match{backend_->compare(*found, expected, precision_, disturbed), sharding};
    match.sharding.shape = found->shape;
    if (!furthest || match.comparison.error > furthest->comparison.error) {
      furthest = std::move(match);
    }
  }
  return furthest;
}

std::vector<Values::Layout> Values::layouts(const Pieces& pieces, const Shape& shape,
                                            bool sums) const {
  using enum Placement::Kind;
  const Piece& first = first_piece(pieces);
  if (first.sharding != nullptr) return {{*first.sharding}};
  const std::vector<int> ranks = ranks_of(pieces);
  std::vector<int> distinct = ranks;
  if (ranks.size() > 1) {
    std::vector<Numbers> tensors;
    for (const auto& [rank, piece] : pieces) tensors.push_back((*this)[piece]);
    distinct = backend_->distinct(tensors);
    for (int& position : distinct) position = ranks.at(position);
  }

  std::vector<Layout> found;
  const auto add = [&found](Layout layout) {
    if (std::ranges::count(found, layout) == 0) found.push_back(std::move(layout));
  };
  const Shape& own = first.local->shape;
  if (const auto [ours, theirs] = std::ranges::mismatch(own, shape);
      ours != own.end() && theirs != shape.end()) {
    const auto dim = static_cast<int>(ours - own.begin());
    add({Sharding::plain(ranks, kShard, dim)});
    add({Sharding::plain(distinct, kShard, dim)});
    return found;
  }
  Layout each;
  for (const int rank : distinct) each.push_back(Sharding::plain({rank}, kReplicate));
  add(std::move(each));
  if (sums && distinct.size() > 1 && is_floating(*first.local)) {
    add({Sharding::plain(ranks, kPartial, 0, "sum")});
    add({Sharding::plain(distinct, kPartial, 0, "sum")});
    add({Sharding::plain(ranks, kPartial, 0, "avg")});
  }
  return found;
}

Values values_of(Backend& backend, const Ranks& ranks) {
  std::vector<int> programs;
  for (const Dataflow& rank : ranks) programs.push_back(rank.recording().program);
  return {backend, std::move(programs), precision_of(ranks)};
}

Values values_of(Backend& backend, const Dataflow& alone) {
  return {backend, {alone.recording().program}, {}};
}

std::vector<int> ranks_of(const Pieces& pieces) {
  std::vector<int> ranks;
  for (const auto& [rank, piece] : pieces) ranks.push_back(rank);
  return ranks;
}

void append_pieces(std::vector<Piece>& list, const Pieces& pieces) {
  for (const auto& [rank, piece] : pieces) list.push_back(piece);
}

Numbers total_of(std::vector<Numbers> terms, double divisor) {
  if (terms.size() == 1 && divisor == 1) return std::move(terms.front());
  Numbers total{.kind = Numbers::Kind::kSum, .shape = terms.at(0).shape};
  total.weights.assign(terms.size(), 1 / divisor);
  total.parts = std::move(terms);
  return total;
}

/// torch adds no numbers of 8 bits or fewer.
bool is_floating(const TensorType& type) {
  return type.dtype == "f64" || type.dtype == "f32" || type.dtype == "f16" || type.dtype == "bf16";
}

}  // namespace shardlens::validation
