#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include <fmt/core.h>

#include "server/analysis/graph/draft.h"
#include "server/analysis/graph/layers.h"
#include "server/analysis/graph/stems.h"
#include "server/trace/notation.h"

namespace shardlens::graph {
namespace {

/// Numbers start again in each layer, so equal layers read the same and an edit of one layer leaves
/// the names of the others alone.
class Naming {
 public:
  explicit Naming(Draft& draft)
      : draft_(draft),
        graph_(draft.graph),
        trace_(*graph_.trace),
        layers_(find_layers(trace_)),
        stems_(names_in_source(draft)),
        gradient_of_(graph_.tensors.size(), kNone) {}

  void run() {
    link_tangents();
    name_inputs();
    name_parameters_and_outputs();
    for (const Gradient& gradient : trace_.gradients) {
      const Id of = draft_.tensor_of[gradient.value];
      const Id tensor = draft_.tensor_of[gradient.gradient];
      if (of != kNone && tensor != kNone && !stems_[of].empty() && stems_[tensor].empty() &&
          gradient_of_[tensor] == kNone && graph_.tensors[tensor].producer != kNone) {
        gradient_of_[tensor] = of;
      }
    }
    name_intermediates();
    name_gradients();
    for (auto* ports : {&graph_.inputs, &graph_.outputs}) {
      for (Port& port : *ports) {
        const bool says_more = ports == &graph_.outputs && port.name != "output" &&
                               port.name != "loss" &&
                               port.name != graph_.qualified_name(port.tensor);
        if (!says_more) {
          port.name.clear();
        }
      }
    }
  }

 private:
  struct Scope {
    std::unordered_set<std::string> taken;
    std::unordered_map<std::string, int> next_number;  ///< By stem.
  };

  [[nodiscard]] Id layer_of(Id module) const { return module == kNone ? kNone : layers_[module]; }
  [[nodiscard]] Id around(Id layer) const { return layer_of(trace_.modules[layer].parent); }

  bool is_taken(const std::string& name, Id layer) {
    if (layer != kNone && scopes_[kNone].taken.contains(trace_.modules[layer].path + '.' + name)) {
      return true;
    }
    // The bound is for a trace whose module paths contradict its parents.
    for (std::size_t depth = 0; layer != kNone && depth < layers_.size(); ++depth) {
      if (scopes_[layer].taken.contains(name)) {
        return true;
      }
      layer = around(layer);
    }
    return scopes_[kNone].taken.contains(name);
  }

  void give(Id tensor, const std::string& stem, Id layer) {
    Tensor& named = graph_.tensors[tensor];
    if (!named.name.empty()) {
      return;
    }
    Scope& scope = scopes_[layer];
    int& number = scope.next_number[stem];
    do {
      named.name = number == 0 ? stem : fmt::format("{}_{}", stem, number);
      ++number;
    } while (is_taken(named.name, layer));
    named.layer = layer;
    scope.taken.insert(named.name);
  }

  /// A recorded backward pass lists its roots, and then their tangents in the same order.
  void link_tangents() {
    std::vector<Id> roots;
    std::size_t next = 0;
    for (const Role& role : trace_.roles) {
      const Id tensor = draft_.tensor_of[role.value];
      if (role.kind == Role::Kind::kLoss) {
        roots.resize(next == 0 ? roots.size() : 0);
        roots.push_back(tensor);
        next = 0;
      } else if (role.kind == Role::Kind::kTangent && next < roots.size()) {
        const Id root = roots[next++];
        if (tensor != kNone && root != kNone && root != tensor && stems_[tensor].empty()) {
          gradient_of_[tensor] = root;
        }
      }
    }
  }

  void name_inputs() {
    for (const Port& input : graph_.inputs) {
      if (gradient_of_[input.tensor] != kNone) {
        continue;
      }
      std::string& stem = stems_[input.tensor];
      // The recorder only numbers a model's inputs, where the source may have a name for them.
      const bool has_better = !draft_.extent.exported && input.role == Role::Kind::kInput;
      if (!input.name.empty() && (stem.empty() || !has_better)) {
        stem = input.name;
      }
      give(input.tensor, !stem.empty() ? stem : input.role ? "input" : "constant", kNone);
    }
  }

  void name_parameters_and_outputs() {
    for (const Role& role : trace_.roles) {
      const Id tensor = draft_.tensor_of[role.value];
      if (role.kind == Role::Kind::kParameter && tensor != kNone && !role.name.empty() &&
          graph_.tensors[tensor].producer != kNone) {
        stems_[tensor] = role.name + ".unsharded";
        give(tensor, stems_[tensor], kNone);
      }
    }
    for (const Port& output : graph_.outputs) {
      if ((output.role == Role::Kind::kGradient || draft_.extent.exported) &&
          !output.name.empty()) {
        give(output.tensor, output.name, kNone);
        stems_[output.tensor] = output.name;
      } else if (stems_[output.tensor].empty()) {
        stems_[output.tensor] = output.name;
      }
    }
  }

  [[nodiscard]] std::string default_stem(const Node& node) const {
    if (node.kind == Node::Kind::kAlias) {
      return "alias";
    }
    if (node.kind == Node::Kind::kImplicit) {
      return "redistribute";
    }
    const Call& call = graph_.call_of(node);
    const std::string_view stem =
        call.collective ? spell(call.collective->kind) : operator_stem(call.name);
    return std::string(stem.empty() ? "value" : stem);
  }

  /// Outer layers choose first, since their names can be read from the inner ones.
  void name_intermediates() {
    std::map<std::size_t, std::vector<Id>> by_path_length;
    const auto layer_of_tensor = [&](Id tensor) {
      return layer_of(
          trace_.contexts[graph_.nodes[graph_.tensors[tensor].producer].context].module);
    };
    for (const Node& node : graph_.nodes) {
      for (const Id output : node.outputs) {
        const Id layer = layer_of_tensor(output);
        if (gradient_of_[output] == kNone) {
          by_path_length[layer == kNone ? 0 : trace_.modules[layer].path.size()].push_back(output);
        }
      }
    }
    for (const auto& [length, tensors] : by_path_length) {
      for (const Id tensor : tensors) {
        const Node& node = graph_.nodes[graph_.tensors[tensor].producer];
        give(tensor, stems_[tensor].empty() ? default_stem(node) : stems_[tensor],
             layer_of_tensor(tensor));
      }
    }
  }

  void name_gradient(Id tensor) {
    if (gradient_of_[tensor] != kNone) {
      const Tensor& of = graph_.tensors[gradient_of_[tensor]];
      give(tensor, of.name.empty() ? "grad" : of.name + ".grad", of.layer);
    }
  }

  void name_gradients() {
    for (const Port& input : graph_.inputs) {
      name_gradient(input.tensor);
    }
    for (const Node& node : graph_.nodes) {
      std::ranges::for_each(node.outputs, [this](Id output) { name_gradient(output); });
    }
  }

  Draft& draft_;
  Graph& graph_;
  const Trace& trace_;
  std::vector<Id> layers_;
  std::vector<std::string> stems_;
  std::vector<Id> gradient_of_;  ///< By tensor: the named tensor whose gradient it is.
  std::map<Id, Scope> scopes_;   ///< By layer.
};

}  // namespace

void name_tensors(Draft& draft) { Naming(draft).run(); }

}  // namespace shardlens::graph
