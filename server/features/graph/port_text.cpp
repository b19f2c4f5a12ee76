#include "server/features/graph/port_text.h"

#include <charconv>
#include <map>
#include <string>
#include <tuple>

#include <fmt/core.h>

#include "server/features/graph/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

/// A name around its first index: "blocks.", 3, ".norm.weight".
struct IndexedName {
  std::string head;
  int index = -1;
  std::string tail;
};

IndexedName split_at_index(const std::string& name) {
  for (std::size_t begin = 0, end = 0; (end = name.find('.', begin)) != std::string::npos;
       begin = end + 1) {
    int index = 0;
    const auto [rest, error] = std::from_chars(&name[begin], &name[end], index);
    if (error == std::errc{} && rest == &name[end] && index >= 0) {
      return {name.substr(0, begin), index, name.substr(end)};
    }
  }
  return {.head = name};
}

/// Ports with consecutive indices, up or down.
struct Run {
  const graph::Port* port = nullptr;
  IndexedName name;
  int last = 0;
  int count = 1;
  int more_constants = 0;  ///< Of the same type.

  [[nodiscard]] bool continues_with(int index) const {
    return (index - 1 == last && last >= name.index) || (index == last - 1 && last <= name.index);
  }
};

std::vector<Run> find_runs(const graph::Graph& graph, const NodeText& text,
                           const std::vector<graph::Port>& ports) {
  std::vector<Run> runs;
  std::map<std::tuple<std::string, std::string, std::string, std::int64_t>, std::size_t> open;
  std::map<Id, std::size_t> constants;  // By type.
  for (const graph::Port& port : ports) {
    const IndexedName name = split_at_index(graph.qualified_name(port.tensor));
    if (!port.role && name.head.starts_with("constant")) {
      const auto [entry, is_new] =
          constants.try_emplace(graph.tensors[port.tensor].type, runs.size());
      if (!is_new) {
        ++runs[entry->second].more_constants;
        continue;
      }
    }
    if (name.index >= 0 && port.name.empty()) {
      const auto [entry, is_new] =
          open.try_emplace({name.head, name.tail, text.type_text(port.tensor), port.bytes});
      if (!is_new && runs[entry->second].continues_with(name.index)) {
        runs[entry->second].last = name.index;
        ++runs[entry->second].count;
        continue;
      }
      entry->second = runs.size();
    }
    runs.push_back({&port, name, name.index});
  }
  return runs;
}

Id source_of(const graph::Graph& graph, Id tensor) {
  const Id producer = graph.tensors[tensor].producer;
  const Id frame =
      producer == kNone ? kNone : graph.trace->contexts[graph.nodes[producer].context].frame;
  return frame == kNone ? kNone : graph.trace->frames[frame].range;
}

}  // namespace

std::vector<GraphLine> port_lines(const graph::Graph& graph, const NodeText& text,
                                  const std::vector<graph::Port>& ports, int indent) {
  const Trace& trace = *graph.trace;
  const bool several_meshes = graph_wording::meshes_of(graph).size() > 1;
  std::vector<GraphLine> lines;
  for (const Run& run : find_runs(graph, text, ports)) {
    const graph::Port& port = *run.port;
    const bool saved = port.role == Role::Kind::kSaved;
    LineWriter out(indent);
    if (!saved) {
      out.token(GraphToken::kKeyword, graph_wording::spell_role(port)).plain(" ");
    }
    if (!port.name.empty()) {
      out.plain(port.name).plain(" = ");
    }
    text.write_name(out, port.tensor, kNone);
    if (run.count > 1) {
      const GraphSpan name = out.line.spans.back();
      out.line.spans.pop_back();
      out.line.text.resize(name.begin);
      out.token(
          name.token,
          fmt::format("{}{{{}..{}}}{}", run.name.head, run.name.index, run.last, run.name.tail),
          port.tensor);
    }
    text.write_type(out.plain(": "), port.tensor);
    const TensorType& type = trace.types[graph.tensors[port.tensor].type];
    if (run.more_constants > 0) {
      out.remark(fmt::format("and {} more like it", run.more_constants));
    } else if (port.is_view) {
      out.remark("no memory of its own");
    } else if (saved) {
      out.remark(spell_bytes(port.bytes) + (run.count > 1 ? " each" : ""));
    } else if (type.is_dtensor() && several_meshes) {
      out.remark("on " + spell_mesh(trace.meshes[type.mesh]));
    }
    out.line.source = source_of(graph, port.tensor);
    lines.push_back(std::move(out.line));
  }
  return lines;
}

}  // namespace shardlens
