#include "server/features/graph/graph_document.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <ranges>
#include <utility>

#include <fmt/core.h>

#include "protocol/line_index.h"
#include "server/analysis/graph/layers.h"
#include "server/features/graph/header_text.h"
#include "server/features/graph/port_text.h"
#include "server/features/graph/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using graph::Section;
using Sections = std::vector<GraphSection>;

/// Writes one graph, the main one or a subgraph, at the end of a document.
class Printer {
 public:
  Printer(const graph::Graph& graph, Id subgraph, std::vector<GraphLine>& lines)
      : graph_(graph), trace_(*graph.trace), subgraph_(subgraph), text_(graph), lines_(lines) {}

  Sections print_main(const GraphView& view) {
    Sections sections;
    print_ports("inputs", graph_.inputs, sections);
    print_saved([&](Id producer) { return producer == kNone; }, sections);
    for (const Section& phase : view.sections()) {
      lines_.emplace_back();
      shown_source_ = {};
      sections.push_back(print_section(phase, 0));
      if (phase.same_as.empty()) {
        print_saved([&](Id producer) { return producer >= phase.begin && producer < phase.end; },
                    sections);
      }
    }
    print_ports("outputs", graph_.outputs, sections);
    return sections;
  }

  GraphSection print_subgraph() {
    lines_.emplace_back();
    LineWriter out;
    out.token(GraphToken::kKeyword, "subgraph").plain(" ").token(GraphToken::kSection, graph_.name);
    add(std::move(out.plain(":").line));
    GraphSection section{GraphSection::Kind::kSubgraph, visible("subgraph " + graph_.name),
                         count_of(std::ssize(graph_.nodes), "node"), line_number()};
    add_all(port_lines(graph_, text_, graph_.inputs, 1));
    print_nodes(0, static_cast<Id>(graph_.nodes.size()), 1);
    add_all(port_lines(graph_, text_, graph_.outputs, 1));
    section.last_line = line_number();
    return section;
  }

 private:
  using SourceLine = std::pair<Id, int>;  ///< File and line; line 0 for none.

  static std::string visible(std::string_view text) { return LineWriter().plain(text).line.text; }

  [[nodiscard]] int line_number() const { return static_cast<int>(lines_.size()); }

  void add(GraphLine line) {
    line.subgraph = subgraph_;
    lines_.push_back(std::move(line));
  }

  void add_all(std::vector<GraphLine> lines) {
    for (GraphLine& line : lines) {
      add(std::move(line));
    }
  }

  /// One that keeps no memory of its own is only counted, if the document defines it elsewhere.
  template <typename Test>
  void print_saved(const Test& has_producer, Sections& sections) {
    std::vector<graph::Port> ports;
    std::int64_t bytes = 0;
    int views = 0;
    for (const graph::Port& port : graph_.saved) {
      const Id producer = graph_.tensors[port.tensor].producer;
      if (has_producer(producer) && port.is_view && producer != kNone) {
        ++views;
      } else if (has_producer(producer)) {
        ports.push_back(port);
        bytes += port.bytes;
      }
    }
    print_ports("saved for backward", ports, sections,
                fmt::format(", {} on this rank{}", spell_bytes(bytes),
                            views == 0 ? "" : fmt::format("; also {}", count_of(views, "view"))));
  }

  void print_ports(std::string_view title, const std::vector<graph::Port>& ports,
                   Sections& sections, const std::string& size = "") {
    if (ports.empty()) {
      return;
    }
    const std::string detail = count_of(std::ssize(ports), "tensor") + size;
    lines_.emplace_back();
    add(LineWriter().token(GraphToken::kKeyword, title).plain(":").remark(detail).line);
    sections.push_back({GraphSection::Kind::kList, std::string(title), detail, line_number()});
    add_all(port_lines(graph_, text_, ports, 1));
    sections.back().last_line = line_number();
  }

  [[nodiscard]] Id range_of(Id node) const {
    const Id frame = trace_.contexts[graph_.nodes[node].context].frame;
    return frame == kNone ? kNone : trace_.frames[frame].range;
  }

  [[nodiscard]] SourceLine source_line_of(Id node) const {
    const Id range = range_of(node);
    return range == kNone
               ? SourceLine{}
               : SourceLine{trace_.ranges[range].file, trace_.ranges[range].range.begin.line};
  }

  /// Quotes the user's line above the nodes that come from it.
  void print_source(Id node, int indent) {
    const SourceLine source = source_line_of(node);
    if (source.second == 0 || std::exchange(shown_source_, source) == source) {
      return;
    }
    const auto& [file, number] = source;
    std::string_view code =
        files_.try_emplace(file, trace_.files[file].text).first->second.line(number);
    code.remove_prefix(std::min(code.find_first_not_of(" \t"), code.size()));
    LineWriter out(indent);
    out.remark(fmt::format("{}  {}",
                           graph_wording::spell_place(trace_.location_of_range(range_of(node))),
                           code.substr(0, code.find_last_not_of(" \t") + 1)));
    out.line.source = range_of(node);
    add(std::move(out.line));
  }

  void print_nodes(Id begin, Id end, int indent) {
    for (Id node = begin; node < end; ++node) {
      print_source(node, indent);
      add_all(text_.lines_of(node, indent));
    }
  }

  GraphSection print_heading(const Section& section, int indent) {
    const std::string& name = section.name;
    const graph::Totals totals = graph::totals_of(graph_, section.begin, section.end);
    GraphSection entry{.kind = GraphSection::Kind::kPhase,
                       .name = visible(name),
                       .detail = graph_wording::spell_totals(totals)};
    LineWriter out(indent);
    bool for_inductor = false;
    if (section.kind == Section::Kind::kPhase) {
      out.token(GraphToken::kKeyword, name);
    } else if (section.kind == Section::Kind::kRegion) {
      entry.kind = GraphSection::Kind::kRegion;
      for_inductor = graph::is_marked_for_inductor(trace_.regions[section.id]);
      out.token(GraphToken::kKeyword, "region").plain(" ").token(GraphToken::kSection, name);
    } else {
      const Module& module = trace_.modules[section.id];
      entry.kind = GraphSection::Kind::kModule;
      out.token(GraphToken::kSection, name);
      out.line.source = module.forward;
      if (!module.path.empty()) {
        out.plain(" (").token(GraphToken::kType, module.class_name).plain(")");
      }
    }
    out.plain(section.same_as.empty() ? ":" : ": same as " + section.same_as);
    if (entry.kind != GraphSection::Kind::kModule || !section.children.empty() ||
        !section.same_as.empty() || (graph::is_numbered(name) && totals.collectives > 0)) {
      out.remark(entry.detail);
    }
    if (for_inductor) {
      out.remark("marked for Inductor");
      entry.detail += "; marked for Inductor";
    }
    add(std::move(out.line));
    entry.first_line = entry.last_line = line_number();
    return entry;
  }

  GraphSection print_section(const Section& section, int indent) {
    if (!section.same_as.empty()) {
      shown_source_ = {};
      return print_heading(section, indent);
    }
    const auto is_on_first_line = [&](Id node) {
      return source_line_of(node) == source_line_of(section.begin);
    };
    if (section.kind != Section::Kind::kPhase &&
        std::ranges::all_of(std::views::iota(section.begin, section.end), is_on_first_line)) {
      print_source(section.begin, indent);
    } else {
      shown_source_ = {};
    }
    GraphSection entry = print_heading(section, indent);
    const SourceLine above = shown_source_;
    Id next = section.begin;
    for (const Section& child : section.children) {
      print_nodes(next, child.begin, indent + 1);
      entry.children.push_back(print_section(child, indent + 1));
      next = child.end;
    }
    print_nodes(next, section.end, indent + 1);
    shown_source_ = above;
    entry.last_line = line_number();
    return entry;
  }

  const graph::Graph& graph_;
  const Trace& trace_;
  Id subgraph_;
  NodeText text_;
  std::vector<GraphLine>& lines_;
  std::map<Id, LineIndex> files_;
  SourceLine shown_source_;  ///< The quoted line that the next node would stand under.
};

std::string_view escape_sequence_of(GraphToken token) {
  constexpr std::array kSequences{"\x1b[2m",  "\x1b[1m",  "\x1b[1;34m", "", "\x1b[3m", "\x1b[32m",
                                  "\x1b[35m", "\x1b[36m", "\x1b[1;33m", "", ""};
  return kSequences.at(static_cast<std::size_t>(token));
}

}  // namespace

GraphDocument print_graph(GraphView view) {
  GraphDocument document{.view = std::move(view)};
  document.lines = header_lines(document.view);
  document.sections = Printer(document.view.graph, kNone, document.lines).print_main(document.view);
  for (Id index = 0; index < std::ssize(document.view.subgraphs); ++index) {
    document.sections.push_back(
        Printer(document.view.subgraphs[index], index, document.lines).print_subgraph());
  }
  return document;
}

std::string GraphDocument::text(bool color) const {
  std::string text;
  for (const GraphLine& line : lines) {
    const std::string_view whole = line.text;
    int done = 0;
    for (const GraphSpan& span : line.spans) {
      if (const std::string_view sequence = escape_sequence_of(span.token);
          color && !sequence.empty()) {
        text += fmt::format("{}{}{}\x1b[0m", whole.substr(done, span.begin - done), sequence,
                            whole.substr(span.begin, span.end - span.begin));
        done = span.end;
      }
    }
    text.append(whole.substr(done)).push_back('\n');
  }
  return text;
}

}  // namespace shardlens
