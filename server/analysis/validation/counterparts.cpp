#include "server/analysis/validation/counterparts.h"

#include <algorithm>
#include <optional>
#include <set>

#include <fmt/format.h>

namespace shardlens::validation {
namespace {

using Part = Counterparts::Part;
using Copy = Counterparts::Copy;
using Parts = std::vector<Part>;

Numbers numbers_of(const Part& part, const Aspect& aspect, const Values& values) {
  Numbers sum{.kind = Numbers::Kind::kSum};
  for (const auto& [moment, weight] : aspect(*part.parameter)) {
    sum.parts.push_back(values[part.rank->piece(moment)]);
    sum.weights.push_back(weight);
    if (sum.parts.back().shape != initial_piece(part).local->shape) {
      throw Incomparable(fmt::format("{} does not keep its shape through the step",
                                     spell_parameter(*part.rank, *part.parameter)));
    }
  }
  sum.shape = sum.parts.front().shape;
  return sum.weights == std::vector{1.0} ? sum.parts.front() : sum;
}

std::int64_t pool_length(const Counterparts& pair) {
  std::int64_t length = elements_in(pair.alone);
  for (const Copy& copy : pair.copies) length = std::max(length, elements_in(copy.parts));
  return length;
}

std::pair<std::size_t, std::size_t> range_of_updates(const Counterparts& pair) {
  std::set<std::size_t> counts;
  for (const Part& part : pair.alone) counts.insert(part.parameter->updates.size());
  for (const Copy& copy : pair.copies) {
    for (const Part& part : copy.parts) counts.insert(part.parameter->updates.size());
  }
  return {*counts.begin(), *counts.rbegin()};
}

}  // namespace

std::vector<std::pair<Moment, double>> initial_value(const Parameter& parameter) {
  return {{parameter.initial, 1}};
}

Aspect gradient_in(std::size_t update) {
  return [update](const Parameter& parameter) -> std::vector<std::pair<Moment, double>> {
    const std::optional<Moment>& gradient = parameter.updates.at(update).gradient;
    return {{gradient.value_or(parameter.initial), gradient ? 1 : 0}};
  };
}

Aspect unclipped_gradient_in(std::size_t update) {
  return [update](const Parameter& parameter) -> std::vector<std::pair<Moment, double>> {
    const std::optional<Moment>& unclipped = parameter.updates.at(update).unclipped;
    if (unclipped) return {{*unclipped, 1}};
    return gradient_in(update)(parameter);
  };
}

Aspect change_in(std::size_t update) {
  return [update](const Parameter& parameter) -> std::vector<std::pair<Moment, double>> {
    return {{parameter.updates.at(update).result, 1},
            {update == 0 ? parameter.initial : parameter.updates[update - 1].result, -1}};
  };
}

std::size_t Counterparts::updates() const { return range_of_updates(*this).first; }

bool Counterparts::have_equally_many_updates() const {
  return range_of_updates(*this).second == updates();
}

Numbers Counterparts::of_copy(const Copy& copy, const Aspect& aspect, const Values& values,
                              const Values& initial) const {
  if (is_pooled) return pool_of(copy.parts, aspect, values, initial, pool_length(*this));
  const Part& front = copy.parts.front();
  const Sharding* own = front.rank->piece(aspect(*front.parameter).front().first).sharding;
  Numbers whole{.kind = Numbers::Kind::kAssembled,
                .shape = initial_piece(alone.front()).local->shape,
                .axes = own != nullptr ? own->axes : copy.axes};
  for (const Part& part : copy.parts) whole.parts.push_back(numbers_of(part, aspect, values));
  if ((own == nullptr) == copy.axes.empty()) {
    throw Incomparable(fmt::format("{} and its gradient are not both DTensors",
                                   spell_parameter(*front.rank, *front.parameter)));
  }
  return whole;
}

Numbers Counterparts::expected(const Aspect& aspect, const Values& values,
                               const Values& initial) const {
  if (is_pooled) return pool_of(alone, aspect, values, initial, pool_length(*this));
  return numbers_of(alone.front(), aspect, values);
}

Piece initial_piece(const Part& part) { return part.rank->piece(part.parameter->initial); }

std::int64_t elements_in(const Parts& parts) {
  std::int64_t count = 0;
  for (const Part& part : parts) count += initial_piece(part).local->elements();
  return count;
}

Numbers pool_of(const Parts& parts, const Aspect& aspect, const Values& values,
                const Values& initial, std::int64_t length) {
  Numbers pool{.kind = Numbers::Kind::kOrdered, .shape = {length}};
  for (const Part& part : parts) {
    const Sharding* sharding = part.rank->piece(aspect(*part.parameter).front().first).sharding;
    if (sharding != nullptr && sharding->has(Placement::Kind::kPartial)) {
      throw Incomparable(fmt::format("{} has another shape on one rank",
                                     spell_parameter(*part.rank, *part.parameter)));
    }
    pool.parts.push_back(numbers_of(part, aspect, values));
    pool.keys.push_back(initial[initial_piece(part)]);
  }
  return pool;
}

}  // namespace shardlens::validation
