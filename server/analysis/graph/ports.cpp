#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "server/analysis/graph/draft.h"

namespace shardlens::graph {
namespace {

/// The tensors that nodes read and no node defines, in the order of their first use.
std::vector<Id> free_tensors(const Graph& graph) {
  std::vector<Id> found;
  std::vector<bool> listed(graph.tensors.size());
  for (const Node& node : graph.nodes) {
    for (const Id input : node.inputs) {
      if (graph.tensors[input].producer == kNone && !listed[input]) {
        listed[input] = true;
        found.push_back(input);
      }
    }
  }
  return found;
}

std::unordered_set<Id> tensors_of(const std::vector<Port>& ports) {
  std::unordered_set<Id> tensors;
  for (const Port& port : ports) {
    tensors.insert(port.tensor);
  }
  return tensors;
}

/// Adds the gradients of the inputs that no role has named, such as those of plain leaf tensors.
void list_leaf_gradients(Draft& draft) {
  Graph& graph = draft.graph;
  std::unordered_set<Id> listed = tensors_of(graph.outputs);
  std::unordered_set<Id> leaves;
  for (const Port& input : graph.inputs) {
    const bool has_output =
        input.role == Role::Kind::kParameter &&
        std::ranges::find(graph.outputs, input.name + ".grad", &Port::name) != graph.outputs.end();
    if (!has_output) {
      leaves.insert(input.tensor);
    }
  }
  for (const Gradient& gradient : graph.trace->gradients) {
    const Id tensor = draft.tensor_of[gradient.gradient];
    if (tensor != kNone && leaves.contains(draft.tensor_of[gradient.value]) &&
        graph.tensors[tensor].producer != kNone && listed.insert(tensor).second) {
      graph.outputs.push_back({.tensor = tensor, .role = Role::Kind::kGradient});
    }
  }
}

}  // namespace

void list_inputs(Draft& draft) {
  Graph& graph = draft.graph;
  std::vector<const Role*> role_of(graph.tensors.size());
  std::vector<Id> order;
  std::unordered_map<Id, const Role*> parameter_in;  // By storage.
  for (const Role& role : graph.trace->roles) {
    if (const Id storage = graph.trace->values[role.value].storage;
        role.kind == Role::Kind::kParameter && storage != kNone) {
      parameter_in.try_emplace(storage, &role);
    }
    const Id tensor = draft.tensor_of[role.value];
    const bool names_input = role.kind == Role::Kind::kParameter ||
                             role.kind == Role::Kind::kBuffer || role.kind == Role::Kind::kInput ||
                             role.kind == Role::Kind::kTangent;
    if (names_input && tensor != kNone && role_of[tensor] == nullptr) {
      role_of[tensor] = &role;
      if (draft.extent.exported) {
        order.push_back(tensor);
      }
    }
  }
  for (const Id tensor : free_tensors(graph)) {
    if (!draft.extent.exported || role_of[tensor] == nullptr) {
      order.push_back(tensor);
    }
  }
  for (const Id tensor : order) {
    const auto owner = parameter_in.find(graph.tensors[tensor].storage);
    if (const Role* role = role_of[tensor]) {
      graph.inputs.push_back({tensor, role->kind, role->name});
    } else if (owner != parameter_in.end()) {
      // FSDP gathers from flat views of the parameters, made before the step.
      graph.inputs.push_back({tensor, Role::Kind::kParameter, owner->second->name + ".data"});
    } else {
      graph.inputs.push_back({.tensor = tensor});
    }
  }
  if (!draft.extent.exported) {
    // The order of an exported signature, with what has no role at the end.
    std::ranges::stable_sort(
        graph.inputs, {}, [](const Port& port) { return port.role.value_or(Role::Kind::kSaved); });
    list_leaf_gradients(draft);
  }
}

void drop_repeated_roots(Graph& graph) {
  const std::vector<Port> ports = graph.outputs;
  std::erase_if(graph.outputs, [&](const Port& port) {
    const bool is_number = graph.trace->types[graph.tensors[port.tensor].type].shape.empty();
    const Role::Kind kept = is_number ? Role::Kind::kLoss : Role::Kind::kOutput;
    return port.role != kept && port.role != Role::Kind::kGradient &&
           std::ranges::any_of(ports, [&](const Port& other) {
             return other.tensor == port.tensor && other.role == kept;
           });
  });
}

void list_saved(Graph& graph) {
  const Trace& trace = *graph.trace;
  std::vector<bool> read_later(graph.tensors.size());
  for (const Node& node : graph.nodes) {
    const bool reads =
        node.kind != Node::Kind::kOp || graph.call_of(node).kind != Call::Kind::kFactory;
    for (const Id input : node.inputs) {
      read_later[input] = read_later[input] || (reads && graph.phase_of(node) == Phase::kBackward);
    }
  }
  // Inputs and parameters exist anyway: a view of one keeps no memory.
  std::unordered_set<Id> counted{kNone};
  for (const Port& input : graph.inputs) {
    counted.insert(graph.tensors[input.tensor].storage);
  }
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kParameter) {
      counted.insert(trace.values[role.value].storage);
    }
  }
  for (const Node& node : graph.nodes) {
    for (const Id output : node.outputs) {
      if (read_later[output] && graph.phase_of(node) == Phase::kForward) {
        const Id storage = graph.tensors[output].storage;
        const bool is_view = !counted.insert(storage).second;
        graph.saved.push_back({.tensor = output,
                               .role = Role::Kind::kSaved,
                               .bytes = is_view ? 0 : trace.storages[storage].bytes,
                               .is_view = is_view});
      }
    }
  }
}

void keep_phase(Graph& graph, Phase phase) {
  const bool forward = phase == Phase::kForward;
  std::erase_if(graph.outputs,
                [&](const Port& port) { return (port.role == Role::Kind::kGradient) == forward; });
  std::erase_if(graph.nodes, [&](const Node& node) { return graph.phase_of(node) != phase; });
  graph.relink();

  const std::vector<Id> used = free_tensors(graph);
  const std::unordered_set<Id> still_used(used.begin(), used.end());
  std::erase_if(graph.inputs, [&](const Port& port) { return !still_used.contains(port.tensor); });
  std::unordered_set<Id> listed = tensors_of(graph.inputs);
  listed.merge(tensors_of(graph.saved));
  for (const Id tensor : used) {
    if (!listed.contains(tensor)) {
      graph.inputs.push_back({.tensor = tensor});
    }
  }
}

}  // namespace shardlens::graph
