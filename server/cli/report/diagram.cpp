#include "server/cli/report/diagram.h"

#include <algorithm>
#include <iterator>
#include <unordered_map>

namespace shardlens::cli {
namespace {

using graph::Section;

Scope scope_of(const Section& section) { return {section.kind, section.id}; }

void index_sections(const std::vector<Section>& sections,
                    std::map<Scope, std::vector<const Section*>>& index) {
  for (const Section& section : sections) {
    index[scope_of(section)].push_back(&section);
    index_sections(section.children, index);
  }
}

/// The model is opened at once: a diagram of one box tells nothing.
bool is_model(const graph::Graph& graph, const Section& section) {
  return section.kind == Section::Kind::kModule && !section.children.empty() &&
         graph.trace->modules[section.id].parent == kNone;
}

/// FSDP gathers a layer's parameters while the layer before it runs. Shown there, that would break
/// up every run of layers, so it joins the stay that it serves.
bool is_prefetch(const graph::Graph& graph, const Section& section) {
  return std::all_of(
      graph.nodes.begin() + section.begin, graph.nodes.begin() + section.end,
      [](const graph::Node& node) { return node.kind == graph::Node::Kind::kMachinery; });
}

void add_boxes(const graph::Graph& graph, const Section& parent, std::vector<DiagramBox>& boxes) {
  const std::vector<Section>& children = parent.children;
  const auto kin_of = [&](Id index) { return children[index].kin; };
  // Backward meets the layers last to first, and must still open the same one as forward.
  std::map<Id, Scope> first_of_kin;
  std::map<Scope, Id> last_stay;
  for (Id index = 0; index < std::ssize(children); ++index) {
    const Scope scope = scope_of(children[index]);
    Scope& first = first_of_kin.try_emplace(kin_of(index), scope).first->second;
    first = std::min(first, scope);
    last_stay[scope] = index;
  }

  Id node = parent.begin;
  Id open_kin = kNone;  // Of the last box, while a layer can still join it.
  const auto add_nodes_until = [&](Id end) {
    for (; node < end; ++node, open_kin = kNone) boxes.push_back({.nodes = {node}});
  };
  std::map<Scope, std::vector<Id>> waiting;
  for (Id index = 0; index < std::ssize(children); ++index) {
    const Section& child = children[index];
    add_nodes_until(child.begin);
    if (is_model(graph, child)) {
      add_boxes(graph, child, boxes);
      node = child.end;
      open_kin = kNone;
      continue;
    }
    std::vector<Id>& nodes = waiting[scope_of(child)];
    for (; node < child.end; ++node) nodes.push_back(node);
    if (index < last_stay[scope_of(child)] && is_prefetch(graph, child)) continue;
    if (std::exchange(open_kin, kin_of(index)) != kin_of(index)) {
      boxes.push_back({.opens = first_of_kin[kin_of(index)]});
    }
    std::ranges::copy(std::exchange(nodes, {}), std::back_inserter(boxes.back().nodes));
    boxes.back().scopes.push_back(scope_of(child));
  }
  add_nodes_until(parent.end);
}

void connect(const graph::Graph& graph, std::vector<DiagramBox>& boxes) {
  std::unordered_map<Id, int> last_writer;
  for (int index = 0; index < std::ssize(boxes); ++index) {
    DiagramBox& box = boxes[index];
    std::set<Id> outside;
    for (const Id id : box.nodes) {
      const graph::Node& node = graph.nodes[id];
      for (const Id tensor : node.inputs) {
        const auto writer = last_writer.find(tensor);
        if (writer == last_writer.end()) {
          if (outside.insert(tensor).second) box.outside.push_back(tensor);
        } else if (writer->second != index) {
          box.sources.insert(writer->second);
        }
      }
      for (const Id tensor : node.writes) last_writer[tensor] = index;
      for (const Id tensor : node.outputs) last_writer[tensor] = index;
    }
  }
}

}  // namespace

std::map<Scope, std::vector<DiagramColumn>> build_diagrams(const graph::Graph& graph) {
  const std::vector<Section> phases = graph::outline(graph);
  std::map<Scope, std::vector<const Section*>> sections;
  index_sections(phases, sections);

  std::map<Scope, std::vector<DiagramColumn>> diagrams;
  for (std::vector<Scope> due = {kWholeStep}; !due.empty();) {
    const auto [diagram, is_new] = diagrams.try_emplace(due.back());
    due.pop_back();
    if (!is_new) continue;
    std::vector<DiagramColumn>& columns = diagram->second;
    bool after_prefetch = false;
    for (const Section* section : sections[diagram->first]) {
      const Phase phase = graph.phase_of(graph.nodes[section->begin]);
      if (!after_prefetch || columns.back().phase != phase) columns.push_back({.phase = phase});
      add_boxes(graph, *section, columns.back().boxes);
      after_prefetch = is_prefetch(graph, *section);
    }
    for (DiagramColumn& column : columns) {
      connect(graph, column.boxes);
      for (const DiagramBox& box : column.boxes) due.push_back(box.opens);
    }
  }
  return diagrams;
}

}  // namespace shardlens::cli
