#include "backend/checks.h"

#include <algorithm>
#include <utility>

namespace shardlens::backend {
namespace {

constexpr int kDisturbedRuns = 4;

Operand read_operand(Message& message) {
  return {message.list(read_axis), message.integers(), message.integer(), message.flag()};
}

bool has_replicas(const Operand& operand) {
  return std::ranges::any_of(operand.axes, [](const Axis& axis) {
    return axis.kind == Axis::Kind::kReplicate && axis.size > 1;
  });
}

/// The inputs after the call, followed by its results.
std::vector<at::Tensor> run_unsharded(const Check& check, const std::vector<Assembled>& operands,
                                      const Devices& devices, bool noisy) {
  std::vector<at::Tensor> values;
  for (std::size_t i = 0; i < check.inputs.size(); ++i) {
    values.push_back(noisy ? disturb(operands[i].value).clone() : operands[i].value.clone());
  }
  if (!check.call) return values;
  for (at::Tensor& result : invoke(*check.call, values, devices)) {
    values.push_back(std::move(result));
  }
  return values;
}

/// No sum in an op has more terms than its largest input has elements.
Precision precision_of(const Check& check, const std::vector<Assembled>& operands) {
  Precision precision{.epsilon = check.epsilon};
  double cancellation = 1;
  for (const Assembled& operand : operands) {
    precision.epsilon = std::max(precision.epsilon, epsilon_of(operand.value.scalar_type()));
    precision.terms = std::max(precision.terms, operand.value.numel());
    cancellation = std::max(cancellation, operand.cancellation);
  }
  precision.epsilon *= cancellation;
  return precision;
}

void compare_results(const Check& check, const std::vector<Assembled>& operands,
                     const Devices& devices, Measurement& measurement) {
  if (std::ranges::all_of(check.outputs, [](const Operand& out) { return out.source < 0; })) return;
  const std::vector<at::Tensor> expected = run_unsharded(check, operands, devices, false);
  const Precision precision = precision_of(check, operands);
  for (std::size_t i = 0; i < check.outputs.size(); ++i) {
    const std::int64_t source = check.outputs[i].source;
    if (source < 0) continue;
    const std::size_t position = check.inputs.size() + i;
    const at::Tensor& found = operands[position].value;
    if (std::cmp_greater_equal(source, expected.size()) || !expected[source].defined() ||
        expected[source].sizes() != found.sizes()) {
      measurement.obstacle = Measurement::Obstacle::kOtherShape;
      continue;
    }
    Comparison comparison = compare(found, expected[source], precision);
    if (comparison.outcome == Comparison::Outcome::kDiffers) {
      std::vector<at::Tensor> disturbed;
      for (int run = 0; run < kDisturbedRuns; ++run) {
        disturbed.push_back(run_unsharded(check, operands, devices, true).at(source));
      }
      comparison = compare(found, expected[source], precision, disturbed);
    }
    if (comparison.outcome == Comparison::Outcome::kUndecided) {
      measurement.obstacle = Measurement::Obstacle::kUndecided;
    } else if (comparison.outcome == Comparison::Outcome::kDiffers) {
      measurement.result = std::move(comparison);
      measurement.operand = static_cast<std::int64_t>(position);
      return;
    } else if (!measurement.result || comparison.error > measurement.result->error) {
      measurement.result = std::move(comparison);
    }
  }
}

}  // namespace

Check read_check(Message& message) {
  return {message.flag() ? std::optional(read_call(message)) : std::nullopt,
          message.list(read_operand), message.list(read_operand), message.real()};
}

Checks::Checks(std::vector<Check> checks, const std::vector<Probe>& kept, Devices devices)
    : checks_(std::move(checks)),
      devices_(devices),
      measurements_(checks_.size()),
      needs_(checks_.size()) {
  for (const Probe& probe : kept) kept_.emplace(probe, at::Tensor());
  for (std::size_t index = 0; index < checks_.size(); ++index) {
    const Check& check = checks_[index];
    for (const auto* operands : {&check.inputs, &check.outputs}) {
      for (const Operand& operand : *operands) {
        for (const Probe probe : operand.probes) {
          if (check_of_.emplace(probe, index).second) needs_[index].push_back(probe);
        }
      }
    }
    missing_.push_back(needs_[index].size());
  }
}

const std::vector<Measurement>& Checks::measurements() const {
  TORCH_CHECK(std::ranges::all_of(missing_, [](std::size_t count) { return count == 0; }),
              "a check lacks a probe");
  return measurements_;
}

void Checks::post(Probe probe, at::Tensor value) {
  if (const auto kept = kept_.find(probe); kept != kept_.end()) kept->second = value;
  const auto owner = check_of_.find(probe);
  if (owner == check_of_.end()) return;
  const std::size_t index = owner->second;
  posted_[probe] = std::move(value);
  if (--missing_[index] > 0) return;
  measurements_[index] = measure(checks_[index]);
  for (const Probe used : needs_[index]) posted_.erase(used);
}

Measurement Checks::measure(const Check& check) const {
  Measurement measurement;
  std::vector<Assembled> operands;
  for (const auto* list : {&check.inputs, &check.outputs}) {
    for (const Operand& operand : *list) {
      std::vector<at::Tensor> pieces;
      for (const Probe probe : operand.probes) pieces.push_back(posted_.at(probe));
      const Assembled& assembled = operands.emplace_back(assemble(operand.axes, pieces));
      if (assembled.unequal && !operand.declared) {
        measurement.obstacle = Measurement::Obstacle::kUndeclaredDiffers;
        continue;
      }
      if (assembled.unequal) {
        measurement.unequal = assembled.unequal;
        measurement.operand = static_cast<std::int64_t>(operands.size()) - 1;
        return measurement;
      }
      if (list == &check.outputs && has_replicas(operand)) ++measurement.replicated_values;
      measurement.replica_error = std::max(measurement.replica_error, assembled.replica_error);
    }
  }
  if (measurement.obstacle != Measurement::Obstacle::kNone) return measurement;
  try {
    compare_results(check, operands, devices_, measurement);
  } catch (const Refusal& refusal) {
    measurement.obstacle = Measurement::Obstacle::kRefused;
    measurement.refusal = refusal.what();
  }
  return measurement;
}

}  // namespace shardlens::backend
