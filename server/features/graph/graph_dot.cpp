#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "server/analysis/graph/outline.h"
#include "server/features/graph/graph_view.h"
#include "server/features/graph/header_text.h"
#include "server/features/graph/node_text.h"
#include "server/features/graph/wording.h"

namespace shardlens {
namespace {

using graph::Section;

/// A DOT string of left-aligned lines.
std::string label(const std::vector<std::string>& lines) {
  std::string text = "\"";
  for (const std::string& line : lines) {
    const std::string visible = LineWriter().plain(line).line.text;
    for (const char letter : visible) {
      text += letter == '"' || letter == '\\' ? "\\" : "";
      text += letter == '&' ? "&amp;" : std::string(1, letter);
    }
    text += "\\l";
  }
  return text + '"';
}

class DotWriter {
 public:
  DotWriter(const graph::Graph& graph, std::string prefix, std::string& out)
      : graph_(graph),
        text_(graph),
        prefix_(std::move(prefix)),
        out_(out),
        box_(graph.nodes.size()) {}

  void write(const std::vector<Section>& phases) {
    for (const Section& phase : phases) {
      write_section(phase);
    }
    for (Id index = 0; index < std::ssize(graph_.nodes); ++index) {
      const graph::Node& node = graph_.nodes[index];
      for (const Id input : node.inputs) {
        // A folded box would drown in the edges from its parameters.
        if (!folded_.contains(box_[index]) || graph_.tensors[input].producer != kNone) {
          connect(source_of(input), fmt::format("{}n{}", prefix_, box_[index]));
        }
      }
      for (const Id written : node.writes) {
        last_writer_[graph_.tensors[written].storage] = index;
      }
    }
    for (Id index = 0; index < std::ssize(graph_.outputs); ++index) {
      const graph::Port& port = graph_.outputs[index];
      const Id producer = graph_.tensors[port.tensor].producer;
      if (producer == kNone || !folded_.contains(box_[producer])) {
        const std::string name = fmt::format("{}out{}", prefix_, index);
        write_port(name, port.name.empty() ? graph_.qualified_name(port.tensor) : port.name,
                   port.tensor);
        connect(source_of(port.tensor), name);
      }
    }
  }

 private:
  void write_port(const std::string& id, const std::string& name, Id tensor) {
    out_ += fmt::format("  {} [label={}, style=\"rounded,filled\", fillcolor=\"#e3eefc\"];\n", id,
                        label({name, text_.type_text(tensor)}));
  }

  /// The box that last defined or changed a tensor.
  std::string source_of(Id tensor) {
    Id node = graph_.tensors[tensor].producer;
    if (const auto writer = last_writer_.find(graph_.tensors[tensor].storage);
        writer != last_writer_.end() && writer->second > node) {
      node = writer->second;
    }
    if (node != kNone) {
      return fmt::format("{}n{}", prefix_, box_[node]);
    }
    const auto [entry, is_new] =
        inputs_.try_emplace(tensor, fmt::format("{}in{}", prefix_, inputs_.size()));
    if (is_new) {
      write_port(entry->second, graph_.qualified_name(tensor), tensor);
    }
    return entry->second;
  }

  void connect(const std::string& from, const std::string& to) {
    if (from != to && edges_.emplace(from, to).second) {
      out_ += fmt::format("  {} -> {};\n", from, to);
    }
  }

  void write_nodes(Id begin, Id end) {
    for (Id index = begin; index < end; ++index) {
      const graph::Node& node = graph_.nodes[index];
      std::vector<std::string> lines{graph_wording::operator_name(graph_, node)};
      for (const Id output : node.outputs) {
        lines.push_back(graph_.tensors[output].name + ": " + text_.type_text(output));
      }
      for (std::string& remark : graph_wording::remarks_on(graph_, node)) {
        lines.push_back(std::move(remark));
      }
      if (node.kind != graph::Node::Kind::kAlias && graph_.call_of(node).collective) {
        lines.front() = text_.call_text(node);
      }
      box_[index] = index;
      out_ += fmt::format("  {}n{} [label={}{}];\n", prefix_, index, label(lines),
                          node.collectives.empty() ? "" : ", style=filled, fillcolor=\"#ffe2b8\"");
    }
  }

  void write_folded(const Section& section) {
    std::fill(box_.begin() + section.begin, box_.begin() + section.end, section.begin);
    folded_.insert(section.begin);
    const graph::Totals totals = graph::totals_of(graph_, section.begin, section.end);
    out_ += fmt::format(
        "  {}n{} [shape=box3d, label={}];\n", prefix_, section.begin,
        label({section.name, "same as " + section.same_as, graph_wording::spell_totals(totals)}));
  }

  void write_section(const Section& section) {
    if (!section.same_as.empty()) {
      write_folded(section);
      return;
    }
    out_ += fmt::format("  subgraph cluster_{}{} {{\n  label={};\n", prefix_, clusters_++,
                        label({section.name}));
    Id next = section.begin;
    for (const Section& child : section.children) {
      write_nodes(next, child.begin);
      write_section(child);
      next = child.end;
    }
    write_nodes(next, section.end);
    out_ += "  }\n";
  }

  const graph::Graph& graph_;
  NodeText text_;
  std::string prefix_;
  std::string& out_;
  std::vector<Id> box_;  ///< By node: itself, or the first node of the folded layers that it is in.
  std::set<Id> folded_;
  std::map<Id, std::string> inputs_;  ///< The boxes of the tensors that no node defines.
  std::map<Id, Id> last_writer_;      ///< By storage.
  std::set<std::pair<std::string, std::string>> edges_;
  int clusters_ = 0;
};

}  // namespace

std::string render_graph_dot(const GraphView& view) {
  std::vector<std::string> header;
  for (const GraphLine& line : header_lines(view)) {
    header.push_back(line.text.substr(2));
  }
  std::string out = fmt::format(
      "digraph shardlens {{\n"
      "  graph [label={}, labelloc=t, labeljust=l, fontname=monospace, fontsize=11, color=gray];\n"
      "  node [shape=box, fontname=monospace, fontsize=10];\n",
      label(header));
  DotWriter(view.graph, "", out).write(view.sections());
  for (Id index = 0; index < std::ssize(view.subgraphs); ++index) {
    out += fmt::format("  subgraph cluster_sub{} {{\n  label={};\n", index,
                       label({"subgraph " + view.subgraphs[index].name}));
    DotWriter(view.subgraphs[index], fmt::format("sub{}_", index), out)
        .write(graph::outline(view.subgraphs[index]));
    out += "  }\n";
  }
  return out + "}\n";
}

}  // namespace shardlens
