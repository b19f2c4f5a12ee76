#include "server/features/graph/wording.h"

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
using graph::Section;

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

std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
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
    remarks.push_back(spell_change(trace, trace.types[graph.tensors[node.inputs[0]].type],
                                   trace.types[graph.tensors[node.outputs[0]].type]));
  }
  if (node.kind == Node::Kind::kBucket) {
    remarks.push_back(fmt::format("{} in one", count_of(std::ssize(node.collectives), "call")));
    remarks.push_back(spell_collective(graph, node.collectives.front(), graph.bytes_of(node)));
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

std::string section_name(const Graph& graph, const Section& section) {
  std::string name;
  if (section.kind == Section::Kind::kPhase) {
    name = shardlens::spell(graph.phase_of(graph.nodes[section.begin]));
  } else if (section.kind == Section::Kind::kRegion) {
    name = graph.trace->regions[section.id].name;
  } else {
    const Module& module = graph.trace->modules[section.id];
    name = module.path.empty() ? module.class_name : module.path;
  }
  return name.find_first_not_of(' ') == std::string::npos ? "unnamed" : name;
}

Repeats repeats_from(const Graph& graph, const std::vector<Section>& siblings, std::size_t first) {
  std::size_t end = first + 1;
  while (end < siblings.size() && siblings[end].same_as == siblings[first].same_as &&
         siblings[end].begin == siblings[end - 1].end) {
    ++end;
  }
  Repeats repeats{end, section_name(graph, siblings[first]),
                  section_name(graph, siblings[siblings[first].same_as])};
  if (end > first + 1) {
    repeats.name += " to " + section_name(graph, siblings[end - 1]);
  }
  return repeats;
}

std::string spell_place(const Location& location) {
  return fmt::format("{}:{}", location.file.substr(location.file.rfind('/') + 1),
                     location.range.begin.line);
}

}  // namespace shardlens::graph_wording
