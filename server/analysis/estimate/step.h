#pragma once

#include <string>
#include <vector>

#include "server/analysis/step_parts.h"
#include "server/trace/trace.h"

namespace shardlens::estimate {

/// The last training step of a rank, which stands for all later ones. It refers to its trace.
struct Step {
  explicit Step(const Trace& trace);

  /// Whether later steps repeat this op of the step: it is no set-up, and makes no optimizer state.
  [[nodiscard]] bool repeats(Id op) const;
  /// In a script that uses no GPU, every tensor is taken to be on one.
  [[nodiscard]] bool is_on_gpu(Id storage) const {
    return storage != kNone && !(uses_gpu && trace.storages[storage].on_host);
  }
  [[nodiscard]] const Context& context_of(Id op) const {
    return trace.contexts[trace.ops[op].context];
  }

  const Trace& trace;
  StepParts parts;
  Id first = 0;  ///< Its first op of the forward pass.
  Id end = 0;    ///< The first op after the training loop.
  bool is_first_step = true;
  bool uses_gpu = false;
  /// By storage.
  std::vector<bool> holds_optimizer_state, holds_gradient;
  bool tf32_matmul = false;
  bool tf32_convolution = true;
  std::string allocator_options;  ///< The value of PYTORCH_CUDA_ALLOC_CONF.
};

/// Whether the trace holds all of a step, so that an estimate from it is not too low.
bool has_whole_step(const Trace& trace);

}  // namespace shardlens::estimate
