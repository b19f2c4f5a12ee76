#include "server/features/graph/wording.h"

#include <algorithm>
#include <array>
#include <iterator>

#include <fmt/core.h>

#include "server/trace/nesting.h"
#include "server/trace/notation.h"
#include "server/trace/spellings.h"

namespace shardlens::graph_wording {
namespace {

using graph::Graph;
using graph::Node;

/// "P(sum) -> S(1) on tp", for the axes that change.
std::string spell_change(const Trace& trace, const TensorType& from, const TensorType& to) {
  std::string text;
  for (std::size_t axis = 0; from.mesh == to.mesh && axis < to.placements.size(); ++axis) {
    if (from.placements[axis] != to.placements[axis]) {
      text += fmt::format("{}{} -> {} on {}", text.empty() ? "" : ", ", from.placements[axis].text,
                          to.placements[axis].text, trace.meshes[to.mesh].names[axis]);
    }
  }
  return text;
}

/// The same for the backward of `from_local`, which redistributes but returns only the shard.
std::string spell_hidden_change(const Graph& graph, const Node& node, const TensorType& from) {
  const Mesh& mesh = graph.trace->meshes[from.mesh];
  TensorType to = from;
  for (const Id op : node.collectives) {
    const Collective& call = graph.collective(op);
    const auto axis = std::ranges::find(mesh.groups, call.group);
    const bool replicates =
        call.kind == CollectiveKind::kAllReduce || call.kind == CollectiveKind::kAllGather;
    if (axis != mesh.groups.end()) {
      to.placements[axis - mesh.groups.begin()].text = replicates ? "R" : "S";
    }
  }
  return spell_change(*graph.trace, from, to);
}

}  // namespace

std::string_view spell(graph::Level level) {
  return level == graph::Level::kLocal ? "local" : "dtensor";
}

std::string_view spell(graph::Part part) {
  return std::array{"joint", "forward", "backward"}.at(static_cast<std::size_t>(part));
}

std::string_view spell(graph::Pass pass) {
  return std::array{"none", "bucket", "prefetch"}.at(static_cast<std::size_t>(pass));
}

std::string_view spell_role(const graph::Port& port) {
  return port.role ? kRoleNames.at(static_cast<std::size_t>(*port.role)) : "tensor";
}

std::string spell_totals(const graph::Totals& totals) {
  const std::string nodes = count_of(totals.nodes, "node");
  return totals.collectives == 0
             ? nodes
             : fmt::format("{}, {}, {}", nodes, count_of(totals.collectives, "collective"),
                           spell_bytes(totals.bytes));
}

std::string operator_name(const Graph& graph, const Node& node) {
  if (node.kind == Node::Kind::kAlias) {
    return "alias";
  }
  const Call& call = graph.call_of(node);
  if (node.kind == Node::Kind::kMachinery || node.kind == Node::Kind::kBucket) {
    const std::string& agent = graph.trace->contexts[node.context].agent;
    return fmt::format("{}.{}", node.kind == Node::Kind::kBucket ? "bucket" : agent,
                       shardlens::spell(call.collective->kind));
  }
  if (call.collective) {
    return std::string(shardlens::spell(call.collective->kind));
  }
  if (call.kind == Call::Kind::kWait) {
    return "wait";
  }
  if (call.kind == Call::Kind::kBoundary) {
    return call.name.substr(call.name.find('.') + 1);
  }
  constexpr std::string_view kDefault = ".default";
  return call.name.substr(0,
                          call.name.size() - (call.name.ends_with(kDefault) ? kDefault.size() : 0));
}

std::string spell_collective(const Graph& graph, Id op, std::int64_t bytes) {
  const Collective& call = graph.collective(op);
  std::string text(shardlens::spell(call.kind));
  if (!call.reduce.empty()) {
    text += fmt::format("({})", call.reduce);
  }
  text +=
      fmt::format(" on {}, {}", spell_group(graph.trace->groups[call.group]), spell_bytes(bytes));
  return call.peer < 0 ? text : fmt::format("{}, with rank {}", text, call.peer);
}

std::vector<std::string> remarks_on(const Graph& graph, const Node& node) {
  const Trace& trace = *graph.trace;
  std::vector<std::string> remarks;
  if (node.kind == Node::Kind::kAlias) {
    return remarks;
  }
  const Call& call = graph.call_of(node);
  if (call.kind == Call::Kind::kBoundary && node.inputs.size() == 1 && node.outputs.size() == 1) {
    const TensorType& from = trace.types[graph.tensors[node.inputs[0]].type];
    const TensorType& to = trace.types[graph.tensors[node.outputs[0]].type];
    remarks.push_back(from.is_dtensor() && !to.is_dtensor() ? spell_hidden_change(graph, node, from)
                                                            : spell_change(trace, from, to));
  }
  if (node.kind == Node::Kind::kBucket) {
    remarks.push_back(fmt::format("{} in one, {}", count_of(std::ssize(node.collectives), "call"),
                                  spell_bytes(graph.bytes_of(node))));
  } else if (!call.collective) {
    for (const Id op : node.collectives) {
      remarks.push_back(spell_collective(graph, op, graph.collective(op).bytes));
    }
  } else {
    remarks.push_back(spell_bytes(graph.bytes_of(node)));
  }
  if (node.kind == Node::Kind::kOp && !node.collectives.empty() &&
      is_implicit(trace, trace.ops[node.collectives.front()])) {
    remarks.emplace_back("implicit");
  }
  if (call.kind == Call::Kind::kRead) {
    remarks.emplace_back("read by Python");
  }
  if (node.prefetched) {
    remarks.emplace_back("prefetched");
  }
  if (trace.contexts[node.context].agent == "partitioner") {
    remarks.emplace_back("moved from backward");
  }
  if (trace.contexts[node.context].recompute) {
    remarks.emplace_back("recomputed");
  }
  if (trace.ops[node.op].failed) {
    remarks.emplace_back("failed");
  }
  std::erase(remarks, "");
  return remarks;
}

std::set<std::string> meshes_of(const Graph& graph) {
  const Trace& trace = *graph.trace;
  std::set<Id> used;
  for (const graph::Tensor& tensor : graph.tensors) {
    used.insert(trace.types[tensor.placed == kNone ? tensor.type : tensor.placed].mesh);
  }
  used.erase(kNone);
  std::set<std::string> meshes;
  for (const Id mesh : used) {
    meshes.insert(spell_mesh(trace.meshes[mesh]));
  }
  return meshes;
}

std::string spell_place(const Location& location) {
  return fmt::format("{}:{}", location.file.substr(location.file.rfind('/') + 1),
                     location.range.begin.line);
}

}  // namespace shardlens::graph_wording
