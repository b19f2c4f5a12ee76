#include "server/analysis/validation/values.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shardlens::validation {
namespace {

/// Each of two axes cuts a dimension in which the shapes differ or, with `sums`, holds terms.
std::vector<Sharding> grids_of(const std::vector<int>& ranks, const Shape& own, const Shape& whole,
                               bool sums) {
  std::vector<Axis> choices;
  for (std::size_t dim = 0; dim < std::min(own.size(), whole.size()); ++dim) {
    if (own[dim] != whole[dim]) {
      choices.push_back({.kind = Placement::Kind::kShard, .dim = static_cast<int>(dim)});
    }
  }
  if (sums) choices.push_back({.kind = Placement::Kind::kPartial, .reduce = "sum"});
  std::vector<Sharding> grids;
  const auto count = static_cast<int>(ranks.size());
  for (int size = 2; size < count; ++size) {
    for (Axis outer : count % size == 0 ? choices : std::vector<Axis>()) {
      for (Axis inner : choices) {
        outer.size = count / size;
        inner.size = size;
        grids.push_back({.ranks = ranks, .axis_names = {"", ""}, .axes = {outer, inner}});
      }
    }
  }
  return grids;
}

}  // namespace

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
    if (tries_more_layouts_) {
      for (Sharding& grid : grids_of(distinct, own, shape, sums && is_floating(*first.local))) {
        add({std::move(grid)});
      }
    }
    return found;
  }
  Layout each;
  for (const int rank : distinct) each.push_back(Sharding::plain({rank}, kReplicate));
  add(std::move(each));
  if (sums && distinct.size() > 1 && is_floating(*first.local)) {
    add({Sharding::plain(ranks, kPartial, 0, "sum")});
    add({Sharding::plain(distinct, kPartial, 0, "sum")});
    add({Sharding::plain(ranks, kPartial, 0, "avg")});
  } else if (sums && tries_more_layouts_ && first.local->dtype == "i64") {
    add({Sharding::plain(ranks, kPartial, 0, "sum")});
    add({Sharding::plain(distinct, kPartial, 0, "sum")});
  }
  return found;
}

DisturbedRuns::DisturbedRuns(Backend& backend, const Dataflow& reference, std::vector<Piece> wanted)
    : blank_(values_of(backend, reference)), wanted_(std::move(wanted)) {}

const std::vector<Values>& DisturbedRuns::runs() {
  while (runs_.size() < kDisturbedRuns) {
    runs_.emplace_back(blank_).execute(wanted_, Execution::Mode::kDisturbed);
  }
  return runs_;
}

void DisturbedRuns::release() {
  for (Values& run : std::exchange(runs_, {})) run.release();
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

double ranks_factor(const Comparison& comparison, std::size_t world_size) {
  constexpr double kLeast = 1e-3;
  constexpr double kMost = 0.03;
  const bool is_scalar = std::ranges::all_of(comparison.element, [](auto at) { return at == 0; }) &&
                         std::abs(std::abs(comparison.found - comparison.expected) -
                                  (comparison.error * std::abs(comparison.expected))) <=
                             1e-6 * std::abs(comparison.expected);
  const double factor = is_scalar ? comparison.found / comparison.expected : comparison.factor;
  const double share = std::clamp(comparison.tolerance, kLeast, kMost);
  for (std::size_t size = 2; size <= world_size; ++size) {
    for (const double wanted : {static_cast<double>(size), 1 / static_cast<double>(size)}) {
      if (world_size % size == 0 && std::abs(factor - wanted) <= share * wanted) return wanted;
    }
  }
  return 0;
}

bool is_rounding_of_zero(const Values& values, const std::vector<Numbers>& gradients,
                         const std::vector<Numbers>& tensors) {
  Backend& backend = values.backend();
  const auto largest = [&backend](const std::vector<Numbers>& some) {
    return std::ranges::max(backend.magnitudes(some), {}, &Magnitude::largest).largest;
  };
  const double own = largest(tensors);
  return own > 0 && 2 * own <= backend.tolerance(values.precision()) * largest(gradients);
}

/// torch adds no numbers of 8 bits or fewer.
bool is_floating(const TensorType& type) {
  return type.dtype == "f64" || type.dtype == "f32" || type.dtype == "f16" || type.dtype == "bf16";
}

}  // namespace shardlens::validation
