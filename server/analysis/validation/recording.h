#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/trace/trace.h"

namespace shardlens::validation {

/// A value of a trace, as it was when `before` ops had begun.
struct Moment {
  Id value = kNone;
  Id before = 0;
};

/// Things by their names, in the model's order.
template <typename T>
using Named = std::vector<std::pair<std::string, T>>;

template <typename T>
const T* find_named(const Named<T>& table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &std::pair<std::string, T>::first);
  return found == table.end() ? nullptr : &found->second;
}

/// The ops from `first` up to `end`.
struct OpRange {
  Id first = 0;
  Id end = 0;
};

struct ModuleCall {
  Id context = kNone;
  OpRange ops;
  Named<Moment> members;  ///< Parameters and buffers, when the call began.
  std::vector<Moment> inputs;
  std::vector<Moment> outputs;
  std::map<int, std::vector<Moment>> tangents;  ///< For an output, the gradients that reached it.
  std::map<int, std::vector<Moment>> input_gradients;
};

/// A module that the script itself calls, during the first training step.
struct TopLevelModule {
  /// The ranks over which a data-parallel gradient is summed, and what it is divided by.
  struct Averaging {
    std::vector<int> ranks;
    double divisor = 1;
  };

  std::string class_name;
  std::set<Id> modules;  ///< It, and all below it.
  Named<Averaging> averaged;
  std::vector<ModuleCall> calls;
  Named<Moment> gradients;        ///< After the last backward pass.
  Named<Moment> final_gradients;  ///< When the step ended.
  bool takes_objects = false;     ///< An argument is neither a tensor nor a plain value.
  bool in_autograd_grad = false;  ///< `autograd.grad` went through one of its outputs.
  bool has_other_paths = false;   ///< The loss reaches into it other than through its outputs.
  bool has_gradient_hooks = false;
};

/// One step of an optimizer, for one of its parameters.
struct Update {
  Id context = kNone;
  std::string settings;            ///< Of its group, such as the learning rate.
  std::optional<Moment> gradient;  ///< As the optimizer sees it.
  Moment result;
  /// Before the gradient was clipped by its norm, which hides a wrong scale. `Dataflow` sets it.
  std::optional<Moment> unclipped;
};

/// A tensor that an optimizer holds, a member of a top-level module, or another leaf of backward.
struct Parameter {
  enum class Kind : std::uint8_t {
    kHeld,
    /// No optimizer holds it. Its one update has what the whole run made of it and, in a run
    /// without optimizers, the first step's gradient.
    kTrainable,
    kFixed,  ///< It needs no gradient.
  };

  Kind kind = Kind::kHeld;
  std::string name;  ///< Empty outside modules.
  Moment initial;
  std::vector<Update> updates;
};

/// The norm that a value had in the script's own process.
struct Witness {
  Moment moment;
  Id context = kNone;
  double norm = 0;
};

/// Ops that ran with real numbers in one process, and what their trace does not tell about them.
/// The worker keeps the bytes of their constants, and so can execute them again.
struct Recording {
  std::shared_ptr<const Trace> trace;
  OpRange ops;
  int program = 0;  ///< How the backend knows it.

  std::map<Id, std::vector<int>> mesh_ranks;  ///< Of the meshes that hold this rank.
  std::map<std::string, double> norm_orders;  ///< By the text of a placement.
  /// For a looked-up embedding, the mask of the rows that belong to other ranks and count as zeros.
  std::map<Id, Id> masks;
  std::map<Id, std::string> object_arguments;   ///< For a call, the class of such an argument.
  std::map<Id, std::vector<int>> none_results;  ///< For an op, the positions that its outputs skip.
  std::set<Id> handled_ops;  ///< DTensor gave them to a handler instead of a sharding rule.
  std::vector<OpRange> parallelizing;  ///< Within `parallelize_module`, `fully_shard` or the like.
  bool on_gpu = false;
  bool allows_tf32 = false;  ///< For matrix products.
  int dropouts = 0;          ///< Calls that were switched off.
  bool derailed = false;     ///< Real ranks would not have got past one of its collectives.
  bool got_made_up = false;  ///< From a collective, since some rank was derailed or had failed.
  bool is_shrunk = false;    ///< It ran alone, though the script reckons with several ranks.

  std::vector<Witness> witnesses;
  std::vector<Parameter> parameters;
  std::vector<TopLevelModule> modules;
  /// Of all leaves, when the first step ended. One that is no parameter is "#0", "#1" and so on.
  Named<Moment> gradients;
};

}  // namespace shardlens::validation
