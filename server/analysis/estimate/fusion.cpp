#include "server/analysis/estimate/fusion.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "server/analysis/estimate/memory_kernels.h"

namespace shardlens::estimate {
namespace {

constexpr double kFusedEfficiency = 0.8;  ///< Of the memory's bandwidth.
constexpr double kCompiledHostSeconds = 10e-6;

/// By context. Backward and recomputed ops have the expression and module of their forward op.
std::vector<bool> compiled_contexts(const Step& step) {
  const Trace& trace = step.trace;
  const auto place_of = [&](const Context& context) {
    return std::pair(context.frame == kNone ? kNone : trace.frames[context.frame].range,
                     context.module);
  };
  std::vector<bool> compiled(trace.contexts.size());
  for (const Fact& fact : trace.facts) {
    if (fact.kind != "compiled") continue;
    const Id first = fact.index("first", trace.ops.size()).value_or(fact.before);
    for (Id op = first; op < fact.before; ++op) compiled[trace.ops[op].context] = true;
  }
  std::set<std::pair<Id, Id>> places;
  for (std::size_t index = 0; index < compiled.size(); ++index) {
    if (compiled[index]) places.insert(place_of(trace.contexts[index]));
  }
  for (std::size_t index = 0; index < compiled.size(); ++index) {
    const Context& context = trace.contexts[index];
    const bool follows = context.phase == Phase::kBackward && places.contains(place_of(context));
    // The hooks of FSDP and DDP stay outside the graph.
    compiled[index] = (compiled[index] || follows) && context.agent.empty();
  }
  return compiled;
}

/// Inductor leaves complex numbers to the eager kernels.
bool has_complex_operand(const Trace& trace, const Op& op) {
  return std::ranges::any_of(trace.inputs(op),
                             [&](Id value) { return trace.type_of(value).dtype.starts_with('c'); });
}

/// A group of fused ops is known by its first op.
class Fusion {
 public:
  Fusion(const Step& step, std::span<const Operator> operators, std::span<Kernel> kernels)
      : step_(step),
        trace_(step.trace),
        operators_(operators),
        kernels_(kernels),
        groups_(kernels.size(), kNone),
        is_stored_(kernels.size()) {}

  void form_groups(const std::vector<bool>& compiled) {
    Id group = kNone;
    for (Id op = step_.first; op < step_.end; ++op) {
      const Op& ran = trace_.ops[op];
      Kernel& kernel = kernels_[op - step_.first];
      const bool communicates = !ran.compound && trace_.calls[ran.call].collective;
      const bool launches = kernel.seconds > 0;
      if (compiled[ran.context] && !communicates) {
        kernel.host_seconds = launches ? kCompiledHostSeconds : 0;
      }
      if (!launches && !communicates) continue;
      if (communicates || !compiled[ran.context] || kernel.blocks_host ||
          !is_fusible(operators_[ran.call].family) || has_complex_operand(trace_, ran)) {
        group = kNone;
        continue;
      }
      if (group == kNone || step_.context_of(group).phase != step_.context_of(op).phase) group = op;
      groups_[op - step_.first] = group;
    }
  }

  /// A result is stored unless only its own group reads it. What a fused op of the backward pass
  /// needs from the forward pass is computed again there, from what is stored anyway.
  void find_stored_results() {
    std::vector<Id> writers(trace_.storages.size(), kNone);
    std::vector<bool> is_read(kernels_.size());
    for (Id op = step_.first; op < step_.end; ++op) {
      const Op& ran = trace_.ops[op];
      const Id group = groups_[op - step_.first];
      if (ran.compound || trace_.calls[ran.call].kind == Call::Kind::kView) continue;
      for (const Access& access : accesses(op)) {
        const Id storage = trace_.values[access.value].storage;
        if (storage == kNone) continue;
        const Id writer = writers[storage];
        if (access.writes) {
          writers[storage] = op;
        } else if (writer != kNone) {
          is_read[writer - step_.first] = true;
          const bool in_one_pass = step_.context_of(writer).phase == step_.context_of(op).phase;
          if (group == kNone || (in_one_pass && group != groups_[writer - step_.first])) {
            is_stored_[writer - step_.first] = true;
          }
        }
      }
    }
    for (std::size_t index = 0; index < is_read.size(); ++index) {
      if (!is_read[index]) is_stored_[index] = true;
    }
  }

  void charge(const Hardware& hardware) {
    std::vector<Id> holders(trace_.storages.size(), kNone);  // The group that has it in registers.
    for (Id op = step_.first; op < step_.end; ++op) {
      const Id group = groups_[op - step_.first];
      if (group == kNone) continue;
      const bool is_stored = is_stored_[op - step_.first];
      double bytes = 0;
      for (const Access& access : accesses(op)) {
        const Id storage = trace_.values[access.value].storage;
        const bool is_held = storage != kNone && std::exchange(holders[storage], group) == group;
        if (access.writes ? is_stored : !is_held) bytes += access.bytes;
      }
      kernels_[op - step_.first] = {
          .kind = KernelKind::kFused,
          .seconds = (is_stored ? kLaunchSeconds : 0) +
                     (bytes / (kFusedEfficiency * hardware.memory_bandwidth)),
          .host_seconds = is_stored ? kCompiledHostSeconds : 0};
    }
  }

 private:
  [[nodiscard]] std::vector<Access> accesses(Id op) const {
    return accesses_of(trace_, trace_.ops[op], operators_[trace_.ops[op].call].family);
  }

  const Step& step_;
  const Trace& trace_;
  std::span<const Operator> operators_;
  std::span<Kernel> kernels_;
  std::vector<Id> groups_;
  std::vector<bool> is_stored_;
};

}  // namespace

bool fuse_compiled_regions(const Step& step, std::span<const Operator> operators,
                           const Hardware& hardware, std::span<Kernel> kernels) {
  const std::vector<bool> compiled = compiled_contexts(step);
  if (std::ranges::count(compiled, true) == 0) return false;
  Fusion fusion(step, operators, kernels);
  fusion.form_groups(compiled);
  fusion.find_stored_results();
  fusion.charge(hardware);
  return true;
}

}  // namespace shardlens::estimate
