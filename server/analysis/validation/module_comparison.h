#pragma once

#include <functional>
#include <vector>

#include "server/analysis/validation/replicas.h"
#include "server/analysis/validation/results.h"

namespace shardlens::validation {

/// The process in which a reference runs, and the top-level module there that it stands for.
struct Host {
  int program = 0;
  int module = 0;
};

/// A module's outputs and gradients must equal those of its unsharded form, which gets the sharded
/// run's parameters, inputs and gradients of the outputs, once for each of the `batches`.
/// `values` must hold `pieces_of_modules`. Throws `Incomparable`.
Judgement compare_module(const std::vector<Stages>& batches, ReferenceKind kind,
                         const std::function<Host(const Replica&)>& host_of, const Values& values);

}  // namespace shardlens::validation
