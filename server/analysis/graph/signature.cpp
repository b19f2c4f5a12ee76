#include "server/analysis/graph/signature.h"

#include <bit>
#include <string>
#include <unordered_map>

#include "server/analysis/graph/layers.h"
#include "server/syntax/hash.h"
#include "server/trace/notation.h"

namespace shardlens::graph {
namespace {

using syntax::Hash;

Hash& add_arguments(Hash& hash, const std::vector<Argument>& arguments) {
  for (const Argument& argument : arguments) {
    hash.add(argument.kind).add(argument.integer);
    hash.add(std::bit_cast<std::uint64_t>(argument.real)).add(argument.name).add(argument.text);
    add_arguments(hash, argument.items);
  }
  return hash.add(arguments.size());
}

}  // namespace

Signatures::Signatures(const Graph& graph) : graph_(graph) {
  const Trace& trace = *graph.trace;
  for (const Call& call : trace.calls) {
    calls_.push_back(add_arguments(Hash().add(call.name), call.arguments).value());
  }
  for (const TensorType& type : trace.types) {
    types_.push_back(Hash().add(spell_type(type)).add(type.mesh).value());
  }
  for (const Context& context : trace.contexts) {
    Hash hash;
    hash.add(context.frame == kNone ? kNone : trace.frames[context.frame].range);
    if (context.module != kNone) {
      const Module& module = trace.modules[context.module];
      hash.add(without_numbers(module.path)).add(module.class_name);
    }
    if (context.region != kNone) {
      hash.add(without_numbers(trace.regions[context.region].name));
    }
    contexts_.push_back(hash.add(context.recompute).value());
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
  return hash.value();
}

}  // namespace shardlens::graph
