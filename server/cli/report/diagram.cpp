#include "server/cli/report/diagram.h"

#include <algorithm>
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

void add_boxes(const graph::Graph& graph, const Section& parent, std::vector<DiagramBox>& boxes) {
  const std::vector<Section>& children = parent.children;
  const auto kin_of = [&](Id index) {
    return children[index].same_as == kNone ? index : children[index].same_as;
  };
  // Backward meets the layers last to first, and must still open the same one as forward.
  std::map<Id, Scope> first_of_kin;
  for (Id index = 0; index < std::ssize(children); ++index) {
    Scope& first = first_of_kin.try_emplace(kin_of(index), scope_of(children[index])).first->second;
    first = std::min(first, scope_of(children[index]));
  }

  Id node = parent.begin;
  const auto add_nodes_until = [&](Id end) {
    for (; node < end; ++node) boxes.push_back({.begin = node, .end = node + 1});
  };
  for (Id index = 0; index < std::ssize(children); ++index) {
    const Section& child = children[index];
    add_nodes_until(child.begin);
    node = child.end;
    if (is_model(graph, child)) {
      add_boxes(graph, child, boxes);
      continue;
    }
    const bool continues =
        index > 0 && kin_of(index) == kin_of(index - 1) && children[index - 1].end == child.begin;
    if (!continues) boxes.push_back({.begin = child.begin, .opens = first_of_kin[kin_of(index)]});
    boxes.back().end = child.end;
    boxes.back().scopes.push_back(scope_of(child));
  }
  add_nodes_until(parent.end);
}

void connect(const graph::Graph& graph, std::vector<DiagramBox>& boxes) {
  std::unordered_map<Id, int> last_writer;
  for (int index = 0; index < std::ssize(boxes); ++index) {
    DiagramBox& box = boxes[index];
    std::set<Id> outside;
    for (Id id = box.begin; id < box.end; ++id) {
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
    for (const Section* section : sections[diagram->first]) {
      DiagramColumn column{.phase = graph.phase_of(graph.nodes[section->begin])};
      add_boxes(graph, *section, column.boxes);
      connect(graph, column.boxes);
      for (const DiagramBox& box : column.boxes) due.push_back(box.opens);
      diagram->second.push_back(std::move(column));
    }
  }
  return diagrams;
}

}  // namespace shardlens::cli
