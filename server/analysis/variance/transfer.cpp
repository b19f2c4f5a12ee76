#include "server/analysis/variance/transfer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "server/analysis/variance/dimensions.h"

namespace shardlens::variance {
namespace {

using Operands = std::span<const Operand>;

template <typename Test>
bool any(Operands operands, const Test& test) {
  return std::ranges::any_of(operands, [&](const Operand& operand) { return test(operand.state); });
}

int rank_of(const Operand& operand) { return static_cast<int>(operand.type->shape.size()); }

/// Of the operands that differ, the one that explains the result best: what the user wrote in the
/// forward pass, on the strongest evidence. There must be one.
State best_explanation(Operands operands) {
  const auto merit = [](const Operand& operand) {
    const State& state = operand.state;
    return std::tuple(state.differs(), !state.nominal, state.source, !state.from_backward,
                      state.cause);
  };
  State state = std::ranges::max_element(operands, {}, merit)->state;
  state.mixed = any(operands, [](const State& other) { return other.differs() && other.mixed; });
  state.own_part =
      !any(operands, [](const State& other) { return other.differs() && !other.own_part; });
  state.computed = any(operands, [](const State& other) { return other.computed; });
  state.presumed = any(operands, [](const State& other) { return other.presumed; });
  state.full_term = kNone;
  return state;
}

State of_same(const Step& step) {
  const Operands operands = step.operands;
  const Family family = step.known.family;
  const bool moves = is_rearrangement(family) || family == Family::kSum;
  const bool weighs = family == Family::kProduct || family == Family::kAffine ||
                      family == Family::kEmbedding || family == Family::kOther ||
                      family == Family::kCustom;
  State state = same_state();
  state.zero = moves && !operands.empty() && (family != Family::kAdd || operands.size() > 1) &&
               !any(operands, [](const State& other) { return !other.zero; });
  state.fraction = step.averages() || (family == Family::kDivide && operands.size() > 1);
  for (const Operand& operand : operands) {
    const State& other = operand.state;
    state.blank = state.blank || other.blank;
    state.weighty = state.weighty || other.weighty;
    state.fraction = state.fraction || (other.fraction && (moves || other.whole_gradient));
    state.whole_gradient = state.whole_gradient || other.whole_gradient;
    if (other.whole || other.whole_gradient) {
      state.whole = state.whole || (other.whole && !step.backward);
      state.summed_at = other.summed_at;
    }
  }
  // Shards of a weight that were drawn from one seed are equal, and still only shards.
  if (weighs && any(operands, [](const State& other) { return !other.whole; })) {
    state.whole = false;
  }
  return state;
}

/// A constant may be meant for each rank, as a count is, but not in the result of a layer.
bool is_full_term(const State& term, const State& sum) {
  return term.same() && (term.weighty || sum.incomplete()) && !term.zero && !term.fraction;
}

/// Whether the result is a pending sum, given that some operand is and none varies otherwise.
bool stays_pending(const Step& step) {
  const auto pending = std::ranges::count_if(
      step.operands, [](const Operand& operand) { return operand.state.pending(); });
  switch (step.known.family) {
    case Family::kMultiply:
    case Family::kProduct:
      return pending == 1;
    case Family::kDivide:
    case Family::kIndex:
      return pending == 1 && step.operands[0].state.pending();
    case Family::kSum:
      return true;
    default:
      // Every backward op is linear in the gradient.
      return is_rearrangement(step.known.family) || (step.backward && pending == 1);
  }
}

/// The operands' sharded dimensions in the output, if they agree. A guess yields to knowledge.
State along_common_dim(const Step& step, Operands operands, const TensorType& output) {
  State state = best_explanation(operands).along(kNoDim);
  bool first = true;
  bool known = false;
  for (const Operand& operand : operands) {
    const bool conforms = (operand.type->elements() <= 1 && output.elements() > 1) ||
                          (state.presumed && operand.state.own_weight());
    if (!operand.state.differs() || conforms) {
      continue;
    }
    const State moved =
        follow_dimension(step.call, step.known, operand.state, *operand.type, output);
    if (moved.dim == kNoDim || (known && !moved.guessed() && moved.dim != state.dim)) {
      return state.along(kNoDim);
    }
    if (first || (!known && !moved.guessed())) {
      state.dim = moved.dim;
      state.outer = moved.outer;
      known = !moved.guessed();
    }
    first = false;
  }
  return state;
}

/// Hand-written tensor parallelism may draw each rank's shard of a weight by itself. How the weight
/// is used then tells how it is cut.
State of_product_with_own_weight(const Step& step, const Operand& input, const State& weight) {
  State state = weight;
  state.computed = state.presumed = true;
  return input.state.same() ? state.along(rank_of(input) - 1)
                            : state.summed(State::Sum::kLikely, step.op);
}

State of_product(const Step& step, const Operand& left, const Operand& right) {
  const std::array both{left, right};
  State state = best_explanation(both).along(kNoDim);
  state.computed = true;
  const State& a = left.state;
  const State& b = right.state;
  const bool left_inner = a.sharded() && a.dim == rank_of(left) - 1;
  const bool right_inner = b.sharded() && b.dim == std::max(rank_of(right) - 2, 0);
  if (b.own_weight() && (a.same() || (left_inner && a.presumed))) {
    return of_product_with_own_weight(step, left, b);
  }
  if (left_inner && right_inner) {
    // Statistics over local samples, and attention within one head, also contract sharded
    // dimensions. A row-parallel layer contracts the innermost one, with a weight.
    const bool features = rank_of(left) > 1 && !left.type->strides.empty() &&
                          left.type->strides.back() == 1 && a.witness != b.witness;
    const bool layer = features && !a.guessed() && !b.guessed() && !(a.computed && b.computed);
    return state.summed(layer && !step.backward ? State::Sum::kContraction : State::Sum::kReduction,
                        step.op);
  }
  if ((a.pending() && b.same()) || (a.same() && b.pending())) {
    return a.pending() ? a : b;
  }
  const bool batch = a.sharded() && b.sharded() && a.dim == b.dim && a.dim < rank_of(left) - 2;
  const State* kept = nullptr;
  if (batch || (a.sharded() && !left_inner && b.same())) {
    kept = &a;
  } else if (b.sharded() && !right_inner && a.same()) {
    kept = &b;
  }
  if (kept != nullptr) {
    state.dim = kept->dim;
    state.outer = kept->outer;
  }
  return state;
}

State of_addition(const Step& step, Operands operands, const TensorType& output) {
  const bool varies = any(operands, [](const State& state) { return state.varying(); });
  State state = along_common_dim(step, operands, output);
  for (const Operand& operand : operands) {
    if (!varies && operand.state.pending() && (!state.pending() || operand.state.sum > state.sum)) {
      state = operand.state;
    }
  }
  for (const Operand& operand : operands) {
    if (operand.state.differs() && operand.state.full_term != kNone) {
      state.full_term = operand.state.full_term;
    } else if (is_full_term(operand.state, state) && state.full_term == kNone && !step.backward &&
               !state.sharded()) {
      state.full_term = step.op;
    }
  }
  if (step.known.adds_constant && state.incomplete() && state.full_term == kNone) {
    state.full_term = step.op;
  }
  return state;
}

State with_bias(const Step& step, const Operand& product, const Operand& bias) {
  if (bias.state.unknown()) {
    return {};
  }
  const Operator add{.family = Family::kAdd};
  const std::array terms{bias, product};
  return of_addition({step.op, step.call, add, terms, step.backward, step.ranks}, terms,
                     *product.type);
}

State of_affine(const Step& step, const TensorType& output) {
  const Operands factors = step.operands.subspan(1);
  Operand product{.type = &output, .state = same_state()};
  if (any(factors, [](const State& state) { return state.differs(); })) {
    product.state = of_product(step, factors[0], factors[1]);
  } else if (any(factors, [](const State& state) { return state.unknown(); })) {
    return {};
  }
  return with_bias(step, product, step.operands[0]);
}

bool convolves_channel_shards(const Step& step) {
  const auto by_channel = [](const Operand& operand) {
    return operand.state.sharded() && !operand.state.guessed() && operand.state.dim == 1;
  };
  return step.known.name == "convolution" && step.operands.size() > 1 &&
         std::ranges::all_of(step.operands.first(2), by_channel);
}

State of_channel_convolution(const Step& step, const TensorType& output) {
  Operand product{.type = &output, .state = best_explanation(step.operands.first(2))};
  product.state = product.state.summed(State::Sum::kContraction, step.op);
  product.state.computed = true;
  return step.operands.size() > 2 ? with_bias(step, product, step.operands[2]) : product.state;
}

/// The gradient of a weight is a sum over the samples, so it is pending when they are sharded.
bool sums_samples(const Step& step, const TensorType& output, int index) {
  const Operand& gradient = step.operands[0];
  const int dim = gradient.state.dim;
  if (!gradient.state.sharded() ||
      any(step.operands, [](const State& state) { return state.differs() && !state.sharded(); })) {
    return false;
  }
  switch (step.known.family) {
    case Family::kNormBackward:
      return output.shape != gradient.type->shape &&
             dim < rank_of(gradient) - std::ssize(output.shape);
    case Family::kChannelBackward:
      return dim != 1 && (index > 0 || output.shape != step.operands[1].type->shape);
    case Family::kEmbeddingBackward:
      return dim < rank_of(gradient) - 1;
    case Family::kSum:
      return reduces_over(step.call, rank_of(gradient), dim);
    case Family::kLoss:
      return output.shape.empty() && index == 0;
    default:
      return false;
  }
}

State of_lookup(const Step& step, const TensorType& output) {
  const State& table = step.operands[0].state;
  const State& indices = step.operands.back().state;
  const State state = best_explanation(step.operands);
  if (step.known.family == Family::kEmbedding && indices.same()) {
    return state.along(table.dim == 1 ? static_cast<int>(output.shape.size()) - 1 : kNoDim);
  }
  if (step.known.family == Family::kEmbedding) {
    return table.same() ? indices.along(indices.dim) : state.along(kNoDim);
  }
  if (table.same() && !output.shape.empty()) {
    return varying_state(State::Source::kData, 0, state.cause, state.witness);
  }
  return along_common_dim(step, step.operands, output);
}

State of_differing(const Step& step, const TensorType& output, int index) {
  const Operands operands = step.operands;
  const Family family = step.known.family;
  const bool pending = any(operands, [](const State& state) { return state.pending(); });
  if (family == Family::kProduct && operands.size() == 2) {
    return of_product(step, operands[0], operands[1]);
  }
  if (family == Family::kAffine && operands.size() == 3) {
    return of_affine(step, output);
  }
  if (convolves_channel_shards(step)) {
    return of_channel_convolution(step, output);
  }
  // What is unknown may be just the part that is missing, but it is hardly a factor of zero.
  if (any(operands, [](const State& state) { return state.unknown(); })) {
    return family == Family::kMultiply ? best_explanation(operands).along(kNoDim) : State{};
  }
  const bool picks =
      family == Family::kSlice || family == Family::kSelect || family == Family::kIndex;
  if ((picks && operands[0].state.mixed) ||
      (family == Family::kCustom &&
       (pending || std::ranges::count_if(operands, [](const Operand& operand) {
                     return operand.state.differs();
                   }) > (step.backward ? 2 : 1)))) {
    return {};
  }
  if (family == Family::kAdd) {
    return of_addition(step, operands, output);
  }
  State state;
  if (pending && !any(operands, [](const State& other) { return other.varying(); }) &&
      stays_pending(step)) {
    state = std::ranges::find_if(operands, [](const Operand& operand) {
              return operand.state.pending();
            })->state;
  } else if (operands.size() > 1 && (family == Family::kEmbedding || family == Family::kIndex)) {
    state = of_lookup(step, output);
  } else if (sums_samples(step, output, index)) {
    state = best_explanation(operands).summed(State::Sum::kReduction, step.op);
  } else {
    state = along_common_dim(step, operands, output);
    state.full_term = is_rearrangement(family) ? operands[0].state.full_term : kNone;
  }
  if (family == Family::kConcat) {
    // A stack of numbers that were picked by rank, such as labels, is a batch.
    if (state.varying() && state.source == State::Source::kData && rank_of(operands[0]) == 0) {
      state = state.along(0);
    }
    state.mixed = state.mixed || any(operands, [](const State& other) { return other.same(); });
  }
  // One number that sums up a tensor differs if any part of that does.
  if ((family == Family::kStatistic || family == Family::kSum) && output.elements() == 1 &&
      state.varying()) {
    state.mixed = false;
  }
  if (step.averages() || (family == Family::kDivide && operands.size() > 1)) {
    state.full_term = kNone;
  }
  return state;
}

}  // namespace

bool Step::averages() const { return known.factor && std::abs((*known.factor * ranks) - 1) < 1e-3; }

State transfer(const Step& step, const TensorType& output, int index) {
  State state;
  if (step.known.factor == 0.0) {
    state = same_state();
    state.zero = true;
  } else if (any(step.operands, [](const State& operand) { return operand.differs(); })) {
    state = of_differing(step, output, index);
  } else if (!any(step.operands, [](const State& operand) { return operand.unknown(); })) {
    state = of_same(step);
  }
  state.combined = any(step.operands, [](const State& operand) { return operand.combined; });
  state.doubt = kNone;
  return state;
}

}  // namespace shardlens::variance
