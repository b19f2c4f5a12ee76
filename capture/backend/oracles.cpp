#include "backend/oracles.h"

#include <algorithm>
#include <exception>
#include <utility>

namespace shardlens::backend {
namespace {

constexpr int kDisturbedRuns = 4;

Operand read_operand(Message& message) {
  return {message.list(read_axis), message.integers(), message.integers(), message.integer(),
          message.flag()};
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
                     const Devices& devices, Verdict& verdict) {
  if (std::ranges::all_of(check.outputs, [](const Operand& out) { return out.source < 0; })) return;
  const std::vector<at::Tensor> expected = run_unsharded(check, operands, devices, false);
  const Precision precision = precision_of(check, operands);
  for (std::size_t i = 0; i < check.outputs.size(); ++i) {
    const std::int64_t source = check.outputs[i].source;
    if (source < 0) continue;
    const std::size_t position = check.inputs.size() + i;
    const at::Tensor& found = operands[position].value;
    Comparison comparison = compare(found, expected.at(source), precision);
    if (comparison.outcome == Comparison::Outcome::kDiffers) {
      std::vector<at::Tensor> disturbed;
      for (int run = 0; run < kDisturbedRuns; ++run) {
        disturbed.push_back(run_unsharded(check, operands, devices, true).at(source));
      }
      comparison = compare(found, expected[source], precision, disturbed);
    }
    if (comparison.outcome == Comparison::Outcome::kUndecided) {
      verdict.obstacle = "its result is not a number, or no larger than its rounding error";
    } else if (comparison.outcome == Comparison::Outcome::kDiffers) {
      verdict.result = std::move(comparison);
      verdict.operand = static_cast<std::int64_t>(position);
      return;
    } else if (!verdict.result || comparison.error > verdict.result->error) {
      verdict.result = std::move(comparison);
    }
  }
}

}  // namespace

Check read_check(Message& message) {
  return {message.integers(), message.flag() ? std::optional(read_call(message)) : std::nullopt,
          message.list(read_operand), message.list(read_operand), message.real()};
}

Oracles::Oracles(std::vector<Check> checks, const std::vector<Probe>& kept, Devices devices)
    : checks_(std::move(checks)),
      devices_(devices),
      verdicts_(checks_.size(), Verdict{.obstacle = "not all ranks reached it"}),
      needs_(checks_.size()) {
  for (const Probe& probe : kept) kept_.emplace(probe, at::Tensor());
  for (std::size_t index = 0; index < checks_.size(); ++index) {
    const Check& check = checks_[index];
    for (const auto* operands : {&check.inputs, &check.outputs}) {
      for (const Operand& operand : *operands) {
        for (std::size_t i = 0; i < check.ranks.size(); ++i) {
          const Probe probe{check.ranks[i], operand.probes.at(i)};
          if (check_of_.emplace(probe, index).second) needs_[index].push_back(probe);
        }
      }
    }
    missing_.push_back(needs_[index].size());
  }
}

bool Oracles::wants(Probe probe) const {
  return check_of_.contains(probe) || kept_.contains(probe);
}

void Oracles::post(Probe probe, at::Tensor value) {
  if (const auto kept = kept_.find(probe); kept != kept_.end()) kept->second = value;
  const auto owner = check_of_.find(probe);
  if (owner == check_of_.end()) return;
  const std::size_t index = owner->second;
  posted_[probe] = std::move(value);
  if (--missing_[index] > 0) return;

  Verdict& verdict = verdicts_[index] = Verdict{};
  try {
    judge(checks_[index], verdict);
  } catch (const c10::Error& error) {
    verdict.obstacle = error.what_without_backtrace();
  } catch (const std::exception& error) {
    verdict.obstacle = error.what();
  }
  for (const Probe& used : needs_[index]) posted_.erase(used);
}

Assembled Oracles::gather(const Check& check, const Operand& operand) const {
  std::vector<at::Tensor> pieces;
  for (std::size_t i = 0; i < check.ranks.size(); ++i) {
    pieces.push_back(posted_.at({check.ranks[i], operand.probes[i]}));
  }
  Assembled assembled = assemble(operand.axes, pieces);
  TORCH_CHECK(assembled.value.sizes() == c10::IntArrayRef(operand.shape), "shards declared as ",
              c10::IntArrayRef(operand.shape), " add up to the shape ", assembled.value.sizes());
  return assembled;
}

void Oracles::judge(const Check& check, Verdict& verdict) {
  std::vector<Assembled> operands;
  for (const auto* list : {&check.inputs, &check.outputs}) {
    for (const Operand& operand : *list) {
      const Assembled& assembled = operands.emplace_back(gather(check, operand));
      if (assembled.unequal && !operand.declared) {
        verdict.obstacle = "an operand that is no DTensor differs between ranks";
        continue;
      }
      if (assembled.unequal) {
        verdict.unequal = assembled.unequal;
        verdict.operand = static_cast<std::int64_t>(operands.size()) - 1;
        return;
      }
      if (list == &check.outputs && has_replicas(operand)) ++verdict.replicated_values;
      verdict.replica_error = std::max(verdict.replica_error, assembled.replica_error);
    }
  }
  if (verdict.obstacle.empty()) compare_results(check, operands, devices_, verdict);
}

}  // namespace shardlens::backend
