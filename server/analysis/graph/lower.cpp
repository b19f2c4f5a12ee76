#include <algorithm>
#include <iterator>
#include <map>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "server/analysis/graph/draft.h"

namespace shardlens::graph {
namespace {

/// How far back a storage's values are searched for an equal one; a buffer can have thousands.
constexpr int kMostViewsCompared = 64;

bool same_layout(const TensorType& a, const TensorType& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.mesh == b.mesh &&
         a.placements == b.placements;
}

class Lowering {
 public:
  Lowering(const std::shared_ptr<const Trace>& trace, const Extent& extent, Level level)
      : trace_(*trace),
        draft_{.graph = {.trace = trace, .level = level},
               .extent = extent,
               .tensor_of = std::vector<Id>(trace->values.size(), kNone)},
        graph_(draft_.graph),
        local_(level == Level::kLocal) {
    for (const Role& role : trace_.roles) {
      if (role.kind == Role::Kind::kParameter || role.kind == Role::Kind::kBuffer) {
        member_in_.try_emplace(trace_.values[role.value].storage, role.value);
      } else if (role.kind == Role::Kind::kTangent) {
        tangents_.insert(role.value);
      }
    }
  }

  Draft run() && {
    const Extent& extent = draft_.extent;
    for (const Role& role : trace_.roles) {
      if (extent.exported && has(role) && is_input(role.kind)) {
        use(role.value);
      }
    }
    for (Id op = extent.begin; op < extent.end; op = trace_.ops[op].end) {
      add_outermost(op);
    }
    add_outputs();
    link_shards();
    return std::move(draft_);
  }

 private:
  /// What the copies of FSDP or DDP have put into a storage.
  struct Flow {
    std::vector<Id> sources;  ///< Tensors, sorted.
    Id node = kNone;          ///< The collective that they last went through.
  };

  static bool is_input(Role::Kind kind) {
    return kind == Role::Kind::kParameter || kind == Role::Kind::kBuffer ||
           kind == Role::Kind::kInput || kind == Role::Kind::kTangent;
  }

  [[nodiscard]] bool has(const Role& role) const {
    const Extent& extent = draft_.extent;
    return role.value >= extent.first_value && role.value < extent.end_value &&
           role.before >= extent.begin && role.before <= extent.end;
  }

  [[nodiscard]] Id shown(Id value) const {
    return local_ && trace_.values[value].local != kNone ? trace_.values[value].local : value;
  }

  [[nodiscard]] std::int64_t offset_of(const Value& value) const {
    return value.local == kNone ? value.offset : trace_.values[value.local].offset;
  }

  [[nodiscard]] bool same_tensor(Id first, Id second) const {
    const Value& a = trace_.values[first];
    const Value& b = trace_.values[second];
    return a.storage != kNone && a.storage == b.storage && offset_of(a) == offset_of(b) &&
           same_layout(trace_.types[a.type], trace_.types[b.type]) &&
           trace_.types[a.type].strides == trace_.types[b.type].strides;
  }

  Id define(Id value, Id node) {
    const auto tensor = static_cast<Id>(graph_.tensors.size());
    const Value& defined = trace_.values[value];
    graph_.tensors.push_back({.type = defined.type, .storage = defined.storage, .producer = node});
    if (node != kNone) {
      graph_.nodes[node].outputs.push_back(tensor);
    }
    if (defined.storage != kNone) {
      values_in_[defined.storage].push_back(value);
    }
    return draft_.tensor_of[value] = tensor;
  }

  Id add_node(Node::Kind kind, Id op, std::vector<Id> inputs) {
    const Id context = trace_.ops[op].context;
    graph_.nodes.push_back({.kind = kind,
                            .op = op,
                            .context = context,
                            .place = context,
                            .inputs = std::move(inputs)});
    return static_cast<Id>(graph_.nodes.size() - 1);
  }

  /// The tensor that a value is, if the graph has it under this or another identity.
  Id find(Id value) {
    value = shown(value);
    Id& tensor = draft_.tensor_of[value];
    const auto siblings = values_in_.find(trace_.values[value].storage);
    if (tensor == kNone && siblings != values_in_.end()) {
      for (const Id other :
           siblings->second | std::views::reverse | std::views::take(kMostViewsCompared)) {
        if (same_tensor(value, other)) {
          return tensor = draft_.tensor_of[other];
        }
      }
    }
    return tensor;
  }

  /// The same, or a new tensor if it lies in memory that the graph has computed.
  Id derive(Id value) {
    value = shown(value);
    if (const Id known = find(value); known != kNone) {
      return known;
    }
    const Id storage = trace_.values[value].storage;
    if (const auto flow = flows_.find(storage);
        flow != flows_.end() && flow->second.node != kNone) {
      return define(value, flow->second.node);
    }
    const auto siblings = values_in_.find(storage);
    const Id base = siblings == values_in_.end() ? kNone : draft_.tensor_of[siblings->second[0]];
    if (base == kNone || graph_.tensors[base].producer == kNone) {
      return kNone;
    }
    return define(value, add_node(Node::Kind::kAlias, current_, {base}));
  }

  /// The same, or else a new input.
  Id use(Id value) {
    const Id tensor = derive(value);
    return tensor != kNone ? tensor : define(shown(value), kNone);
  }

  void add_outermost(Id index) {
    const Op& op = trace_.ops[index];
    const Context& context = trace_.contexts[op.context];
    const std::vector<bool>& aside = draft_.extent.aside;
    if (!is_in_step(context) || (!aside.empty() && aside[index])) {
      note_escapes(op);
      return;
    }
    if (makes_tangent(op)) {
      return;
    }
    graph_.has_backward |= context.phase == Phase::kBackward;
    current_ = index;
    if (!local_ && !op.compound && !context.agent.empty() && !draft_.extent.exported) {
      add_machinery(index);
    } else if (!local_) {
      add_op(index, Node::Kind::kOp);
    } else {
      for (Id inner = index; inner < op.end; ++inner) {
        // An op that failed before any local op ran would otherwise leave no node.
        const Op& leaf = trace_.ops[inner];
        if (!leaf.compound || (leaf.failed && leaf.end == inner + 1)) {
          add_op(inner, Node::Kind::kOp);
        }
      }
    }
  }

  /// The ones that `backward()` starts from are an input, as they are in an exported graph.
  [[nodiscard]] bool makes_tangent(const Op& op) const {
    const Call& call = trace_.calls[op.call];
    return call.kind == Call::Kind::kFactory && call.writes.empty() && op.output_count == 1 &&
           tangents_.contains(trace_.outputs(op)[0]);
  }

  void note_escapes(const Op& op) {
    for (const Id input : trace_.inputs(op)) {
      if (const Id tensor = find(input); tensor != kNone) {
        draft_.escaping.push_back(tensor);
      }
    }
  }

  [[nodiscard]] bool changes_nothing(const Op& op, bool communicates) const {
    const Call& call = trace_.calls[op.call];
    if (op.input_count != 1 || op.output_count != 1 || communicates || !call.writes.empty() ||
        call.kind == Call::Kind::kWait || call.kind == Call::Kind::kRead) {
      return false;
    }
    const Id input = trace_.inputs(op)[0];
    const Id output = trace_.outputs(op)[0];
    return same_tensor(input, output) ||
           (call.kind == Call::Kind::kBoundary &&
            same_layout(trace_.type_of(input), trace_.type_of(output)));
  }

  /// What a view leads back to when it undoes the view before it, as in `t(t(weight))`.
  [[nodiscard]] Id undone_to(const Op& op, Id input) const {
    const Id producer = graph_.tensors[input].producer;
    if (local_ || producer == kNone || op.output_count != 1 ||
        graph_.nodes[producer].kind != Node::Kind::kOp) {
      return kNone;
    }
    const Op& earlier = trace_.ops[graph_.nodes[producer].op];
    const auto is_view = [&](const Op& view) {
      return trace_.calls[view.call].kind == Call::Kind::kView && view.input_count == 1;
    };
    return is_view(op) && is_view(earlier) &&
                   same_tensor(trace_.inputs(earlier)[0], trace_.outputs(op)[0])
               ? graph_.nodes[producer].inputs[0]
               : kNone;
  }

  void add_op(Id index, Node::Kind kind) {
    const Op& op = trace_.ops[index];
    const Call& call = trace_.calls[op.call];
    std::vector<Id> inputs;
    for (const Id input : trace_.inputs(op)) {
      inputs.push_back(use(input));
    }
    std::vector<Id> writes;
    for (const int position : call.writes) {
      writes.push_back(inputs[position]);
    }
    std::vector<Id> collectives;
    for (Id inner = index; inner < op.end; ++inner) {
      const Call& enclosed = trace_.calls[trace_.ops[inner].call];
      if (inner != index && enclosed.name == "dtensor.implicit_redistribute") {
        add_implicit(inner, inputs, writes);
        inner = trace_.ops[inner].end - 1;
      } else if (enclosed.collective) {
        collectives.push_back(inner);
      }
    }
    const bool waits = call.kind == Call::Kind::kWait;
    const bool idle = changes_nothing(op, !collectives.empty());
    if (idle || (waits && op.input_count == 1 && op.output_count == 1)) {
      draft_.tensor_of[trace_.outputs(op)[0]] = inputs[0];
    }
    if (idle || (waits && !local_)) {
      return;
    }
    if (const Id base = inputs.empty() ? kNone : undone_to(op, inputs[0]); base != kNone) {
      draft_.tensor_of[trace_.outputs(op)[0]] = base;
      return;
    }
    const Id node = add_node(kind, index, inputs);
    graph_.nodes[node].collectives = std::move(collectives);
    graph_.nodes[node].writes = waits ? inputs : writes;
    for (const Id output : trace_.outputs(op)) {
      if (std::ranges::find(inputs, draft_.tensor_of[shown(output)]) == inputs.end()) {
        define(shown(output), node);
      }
    }
  }

  /// Adds the redistribution of an operand, and puts its result in the operand's place.
  void add_implicit(Id index, std::vector<Id>& inputs, const std::vector<Id>& writes) {
    const Op& op = trace_.ops[index];
    add_op(index, Node::Kind::kImplicit);
    if (op.input_count == 1 && op.output_count == 1) {
      const auto operand = std::ranges::find(inputs, find(trace_.inputs(op)[0]));
      if (operand != inputs.end() && std::ranges::find(writes, *operand) == writes.end()) {
        *operand = find(trace_.outputs(op)[0]);
      }
    }
  }

  /// Follows data through the copies around a collective, so that one node stands for them all.
  void add_machinery(Id index) {
    const Op& op = trace_.ops[index];
    const Call& call = trace_.calls[op.call];
    if (call.kind == Call::Kind::kView || call.kind == Call::Kind::kFactory) {
      return;
    }
    Flow merged;
    for (int position = 0; std::cmp_less(position, op.input_count); ++position) {
      if (!call.collective && std::ranges::find(call.writes, position) != call.writes.end() &&
          !flows_.contains(trace_.values[trace_.inputs(op)[position]].storage)) {
        continue;  // Only the target of a copy.
      }
      const Id storage = trace_.values[trace_.inputs(op)[position]].storage;
      if (const auto flow = flows_.find(storage); flow != flows_.end()) {
        merged.sources.insert(merged.sources.end(), flow->second.sources.begin(),
                              flow->second.sources.end());
        merged.node = std::max(merged.node, flow->second.node);
      } else if (const Id source = source_of(trace_.inputs(op)[position]); source != kNone) {
        merged.sources.push_back(source);
      }
    }
    std::ranges::sort(merged.sources);
    merged.sources.erase(std::unique(merged.sources.begin(), merged.sources.end()),
                         merged.sources.end());
    draft_.escaping.insert(draft_.escaping.end(), merged.sources.begin(), merged.sources.end());
    if (call.collective) {
      merged.node = add_node(Node::Kind::kMachinery, index, std::exchange(merged.sources, {}));
      graph_.nodes.back().collectives = {index};
    }
    for (const int position : call.writes) {
      flows_[trace_.values[trace_.inputs(op)[position]].storage] = merged;
    }
    for (const Id output : trace_.outputs(op)) {
      flows_[trace_.values[output].storage] = merged;
    }
  }

  /// The tensor that a copy reads: the value itself, else what it is a view or the shard of.
  Id source_of(Id value) {
    const Id storage = trace_.values[value].storage;
    if (const Id known = find(value); known != kNone) {
      return known;
    }
    if (const auto siblings = values_in_.find(storage); siblings != values_in_.end()) {
      const auto whole = std::ranges::find_if(siblings->second, [&](Id other) {
        return trace_.values[other].local != kNone &&
               same_tensor(value, trace_.values[other].local);
      });
      return draft_.tensor_of[whole == siblings->second.end() ? siblings->second.back() : *whole];
    }
    const auto member = member_in_.find(storage);
    return storage == kNone || member == member_in_.end() ? kNone : use(member->second);
  }

  void add_outputs() {
    std::map<std::pair<Id, std::string>, std::size_t> gradients;
    for (const Role& role : trace_.roles) {
      const bool gradient = role.kind == Role::Kind::kGradient;
      if (!has(role) ||
          !(gradient || role.kind == Role::Kind::kOutput || role.kind == Role::Kind::kLoss)) {
        continue;
      }
      const Port port{derive(role.value), role.kind, gradient ? role.name + ".grad" : role.name};
      if (port.tensor == kNone) {
        continue;
      }
      // Of several backward passes that accumulate into one gradient, the last counts.
      const std::size_t end = graph_.outputs.size();
      const std::size_t slot =
          gradient ? gradients.try_emplace({role.module, role.name}, end).first->second : end;
      graph_.outputs.resize(std::max(end, slot + 1));
      graph_.outputs[slot] = port;
    }
    for (const Gradient& gradient : trace_.gradients) {
      const Id of = find(gradient.value);
      if (of != kNone && graph_.tensors[of].producer == kNone && find(gradient.gradient) != kNone) {
        draft_.escaping.push_back(find(gradient.gradient));
      }
    }
  }

  /// At local level a DTensor stands for its shard, and tells where that lies.
  void link_shards() {
    for (Id value = draft_.extent.first_value; local_ && value < draft_.extent.end_value; ++value) {
      if (trace_.values[value].local == kNone) {
        continue;
      }
      const Id tensor = draft_.tensor_of[value] = find(value);
      if (tensor != kNone && graph_.tensors[tensor].placed == kNone) {
        graph_.tensors[tensor].placed = trace_.values[value].type;
      }
    }
    for (const Role& role : trace_.roles) {
      find(role.value);
    }
  }

  const Trace& trace_;
  Draft draft_;
  Graph& graph_;
  bool local_;
  Id current_ = kNone;                                 ///< The latest outermost op of the graph.
  std::unordered_map<Id, std::vector<Id>> values_in_;  ///< By storage, those that define a tensor.
  std::unordered_map<Id, Id> member_in_;               ///< By storage, a parameter or buffer.
  std::unordered_set<Id> tangents_;                    ///< Values.
  std::unordered_map<Id, Flow> flows_;                 ///< By storage.
};

}  // namespace

Draft lower(const std::shared_ptr<const Trace>& trace, const Extent& extent, Level level) {
  return Lowering(trace, extent, level).run();
}

}  // namespace shardlens::graph
