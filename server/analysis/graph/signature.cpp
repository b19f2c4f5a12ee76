#include "server/analysis/graph/signature.h"

#include <bit>
#include <functional>
#include <string>
#include <unordered_map>

#include "server/analysis/graph/layers.h"
#include "server/trace/notation.h"

namespace shardlens::graph {
namespace {

struct Hash {
  std::uint64_t value = 0;

  template <typename Number>
  Hash& add(Number number) {
    constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    value = (std::rotl(value, 23) + static_cast<std::uint64_t>(number) + 1) * kGoldenRatio;
    return *this;
  }
  Hash& add_text(const std::string& text) { return add(std::hash<std::string>{}(text)); }

  Hash& add_arguments(const std::vector<Argument>& arguments) {
    for (const Argument& argument : arguments) {
      add(argument.kind).add(argument.integer).add(std::bit_cast<std::uint64_t>(argument.real));
      add_text(argument.name).add_text(argument.text).add_arguments(argument.items);
    }
    return add(arguments.size());
  }
};

}  // namespace

Signatures::Signatures(const Graph& graph) : graph_(graph) {
  const Trace& trace = *graph.trace;
  for (const Call& call : trace.calls) {
    calls_.push_back(Hash().add_text(call.name).add_arguments(call.arguments).value);
  }
  for (const TensorType& type : trace.types) {
    types_.push_back(Hash().add_text(spell_type(type)).add(type.mesh).value);
  }
  for (const Context& context : trace.contexts) {
    Hash hash;
    hash.add(context.frame == kNone ? kNone : trace.frames[context.frame].range);
    if (context.module != kNone) {
      const Module& module = trace.modules[context.module];
      hash.add_text(without_numbers(module.path)).add_text(module.class_name);
    }
    if (context.region != kNone) {
      hash.add_text(without_numbers(trace.regions[context.region].name));
    }
    contexts_.push_back(hash.add(context.recompute).value);
  }
}

std::uint64_t Signatures::of(Id begin, Id end) const {
  Hash hash;
  std::unordered_map<Id, std::size_t> order;  // Of tensors, by their first mention.
  const auto add_tensors = [&](const std::vector<Id>& tensors) {
    for (const Id tensor : tensors) {
      hash.add(order.try_emplace(tensor, order.size()).first->second);
      hash.add(types_[graph_.tensors[tensor].type]);
    }
    hash.add(tensors.size());
  };
  for (Id index = begin; index < end; ++index) {
    const Node& node = graph_.nodes[index];
    hash.add(node.kind).add(contexts_[node.context]).add(contexts_[node.place]);
    hash.add(calls_[graph_.trace->ops[node.op].call]).add(graph_.trace->ops[node.op].failed);
    for (const Id op : node.collectives) {
      const Collective& collective = graph_.collective(op);
      hash.add(collective.kind).add(collective.group).add(collective.bytes);
    }
    add_tensors(node.inputs);
    add_tensors(node.outputs);
  }
  return hash.value;
}

}  // namespace shardlens::graph
