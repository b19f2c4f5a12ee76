#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/loss_flow.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/operators.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

constexpr double kRoom = 1e-6;
constexpr int kBytesOfANumber = 8;

/// The whole number above 1 by which an operator divides, or else 0.
int count_divided_by(const variance::Operator& known) {
  constexpr double kMost = 1 << 20;
  const double count = 1 / known.factor.value_or(1);
  const bool is_whole = count > 1 && count < kMost && std::abs(count - std::round(count)) < kRoom;
  return is_whole ? static_cast<int>(std::lround(count)) : 0;
}

/// Follows the divisions of gradients in place, through each step.
class Divisions {
 public:
  Divisions(const Trace& trace, Findings& findings) : trace_(trace), findings_(findings) {
    for (const Role& role : trace.roles) {
      if (role.kind == Role::Kind::kGradient) gradients_.insert(trace.values[role.value].storage);
    }
    for (const Op& op : trace.ops) {
      const std::optional<Collective>& collective = trace.calls[op.call].collective;
      if (collective && collective->reduce == "sum" && collective->group != kNone &&
          collective->bytes > kBytesOfANumber && op.parent == kNone &&
          trace.contexts[op.context].agent.empty()) {
        summed_over_.insert(static_cast<int>(trace.groups[collective->group].ranks.size()));
      }
    }
  }

  void follow(Id id) {
    const Op& op = trace_.ops[id];
    const Call& call = trace_.calls[op.call];
    const Context& context = trace_.contexts[op.context];
    // A sum over the ranks makes up for a division, also through a buffer.
    const bool sums =
        call.collective && !call.collective->reduce.empty() && context.agent != "fsdp";
    if (std::exchange(step_, context.step) != context.step || sums) last_.clear();
    if (op.parent != kNone || op.failed) return;
    for (const int position : call.writes) {
      const Id storage = trace_.values[trace_.inputs(op)[position]].storage;
      if (gradients_.contains(storage)) note_write(id, storage);
    }
  }

 private:
  struct Division {
    Id op = kNone;
    bool has_grown = false;  ///< A gradient was added since.
  };

  void note_write(Id id, Id storage) {
    const Op& op = trace_.ops[id];
    const Context& context = trace_.contexts[op.context];
    const variance::Operator known = variance::classify(trace_.calls[op.call]);
    const int count =
        context.agent == "fsdp" || context.agent == "ddp" ? 0 : count_divided_by(known);
    const auto earlier = last_.find(storage);
    if (count > 0) {
      if (earlier != last_.end() && earlier->second.has_grown &&
          trace_.ops[earlier->second.op].call == op.call) {
        report_repetition(op, count);
      } else if (!summed_over_.contains(count) && judged_.insert(context.step).second) {
        judge_weights(op, count);
      }
      last_[storage] = {id};
    } else if (earlier != last_.end() && known.family == variance::Family::kAdd) {
      earlier->second.has_grown = true;
    } else if (earlier != last_.end()) {
      last_.erase(earlier);
    }
  }

  void report_repetition(const Op& op, int count) {
    if (std::exchange(has_reported_, true)) return;
    findings_.push_back(
        {.message = fmt::format("gradients that have already been divided by {} are divided by it "
                                "again, so earlier micro-batches count for less",
                                count),
         .location = trace_.location_of(op),
         .label = "this divides all that has accumulated",
         .help = {"divide the loss instead, by the micro-batches of the whole step; a pipeline's "
                  "schedule then needs `scale_grads=False`"},
         .ranks = {trace_.rank}});
  }

  /// Means whose weights add up to 1 are the whole batch's mean already.
  void judge_weights(const Op& division, int count) {
    std::vector<ScaledLoss> losses = scaled_losses(trace_);
    std::erase_if(losses, [this](const ScaledLoss& loss) {
      return trace_.contexts[trace_.ops[loss.op].context].step != step_;
    });
    const auto is_an_equal_share = [&](const ScaledLoss& loss) {
      return takes_a_mean(trace_.calls[trace_.ops[loss.op].call]) &&
             std::abs((loss.factor * static_cast<double>(losses.size())) - 1) < kRoom;
    };
    if (std::cmp_not_equal(losses.size(), count) ||
        !std::ranges::all_of(losses, is_an_equal_share) || std::exchange(has_reported_, true)) {
      return;
    }
    Diagnostic diagnostic{
        .message = fmt::format("the losses and their gradients are both divided by the {} "
                               "micro-batches, so the gradients are too small by that factor",
                               count),
        .location = trace_.location_of(division),
        .label = "this divides the gradients",
        .help = {"divide only once; a pipeline's schedule does it unless `scale_grads=False`"},
        .ranks = {trace_.rank}};
    relate(diagnostic, trace_.location_of(trace_.ops[losses.front().op]),
           "this mean is divided too");
    findings_.push_back(std::move(diagnostic));
  }

  const Trace& trace_;
  Findings& findings_;
  std::set<Id> gradients_;       ///< Storages.
  std::set<int> summed_over_;    ///< The sizes of the groups over which the script sums tensors.
  std::map<Id, Division> last_;  ///< By storage.
  std::set<int> judged_;         ///< Steps.
  int step_ = 0;
  bool has_reported_ = false;
};

void find_rescaled_gradient(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    Divisions divisions(*trace, findings);
    for (Id id = 0; id < std::ssize(trace->ops); ++id) divisions.follow(id);
  }
}

}  // namespace

const Rule kRescaledGradient{
    .name = "rescaled-gradient",
    .severity = Severity::kWarning,
    .summary = "accumulated gradients are divided by the number of micro-batches more than once",
    .explanation = R"(A pipeline's `schedule.step` divides each parameter's gradient by the number
of its micro-batches, including what earlier calls have accumulated. With several calls before the
optimizer's step, the first batch is divided again each time. A loop that divides by hand does the
same. It is also reported when the loss and the gradients are both divided by that number.)",
    .bad = R"py(
layer = nn.Linear(8, 8)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
for batch in torch.randn(2, 4, 8):
    layer(batch).square().mean().backward()
    layer.weight.grad /= 2
optimizer.step()
)py",
    .good = R"py(
layer = nn.Linear(8, 8)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
for batch in torch.randn(2, 4, 8):
    (layer(batch).square().mean() / 2).backward()
optimizer.step()
)py",
    .is_silent_fault = true,
    .check = find_rescaled_gradient,
};

}  // namespace shardlens::rules
