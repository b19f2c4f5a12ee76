#include <algorithm>
#include <iterator>
#include <map>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/analysis/wording.h"
#include "server/cli/report/diagram.h"
#include "server/cli/report/sections.h"
#include "server/features/graph/graph_view.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

using nlohmann::json;

/// What a browser lays out without a pause.
constexpr std::size_t kMaxBoxes = 250;
constexpr int kMaxColumnsOfAPhase = 24;
constexpr std::size_t kMaxTensors = 12;

class DiagramWriter {
 public:
  DiagramWriter(const graph::Graph& graph,
                const std::map<Scope, std::vector<DiagramColumn>>& diagrams, const Places& places)
      : graph_(graph), trace_(*graph.trace), places_(places) {
    std::map<std::string, int> uses = {{"", 1}};
    for (const auto& [scope, columns] : diagrams) {
      if (scope == kWholeStep) continue;
      const std::string title = title_of(scope);
      const int use = ++uses[title];
      keys_[scope] = use == 1 ? title : fmt::format("{} ({})", title, use);
    }
    for (const graph::Port& port : graph.inputs) {
      if (port.role == Role::Kind::kParameter || port.role == Role::Kind::kBuffer) {
        state_.insert(port.tensor);
      }
    }
    for (const graph::Node& node : graph.nodes) {
      if (node.kind != graph::Node::Kind::kMachinery) continue;
      state_.insert(node.outputs.begin(), node.outputs.end());
    }
  }

  /// Its name, which links show; empty for the whole step.
  [[nodiscard]] std::string key_of(Scope scope) const {
    return scope == kWholeStep ? "" : keys_.at(scope);
  }

  /// Columns that do the same, as micro-batches do, are shown once.
  [[nodiscard]] json diagram(Scope scope, const std::vector<DiagramColumn>& columns) const {
    json shown = json::array();
    std::map<json, std::size_t> alike;
    std::map<Phase, int> of_phase;
    int hidden = 0;
    for (const DiagramColumn& column : columns) {
      json data = column_data(column, title_of(scope) + '.');
      json likeness = likeness_of(data);
      if (const auto known = alike.find(likeness); known != alike.end()) {
        json& repeats = shown[known->second]["repeats"];
        repeats = repeats.get<int>() + 1;
      } else if (++of_phase[column.phase] > kMaxColumnsOfAPhase) {
        ++hidden;
      } else {
        alike.emplace(std::move(likeness), shown.size());
        shown.push_back(std::move(data));
      }
    }
    return {
        {"key", key_of(scope)}, {"title", title_of(scope)}, {"columns", shown}, {"hidden", hidden}};
  }

 private:
  /// A column without the names of its tensors.
  static json likeness_of(json column) {
    for (json& box : column["boxes"]) {
      for (const char* list : {"inputs", "outputs", "outside"}) {
        for (json& tensor : box[list]) tensor.erase("name");
      }
    }
    return column;
  }

  static bool is_module(Scope scope) { return scope.first == graph::Section::Kind::kModule; }

  [[nodiscard]] std::string title_of(Scope scope) const {
    if (scope == kWholeStep) return "step";
    if (!is_module(scope)) return trace_.regions[scope.second].name;
    const Module& module = trace_.modules[scope.second];
    return module.path.empty() ? module.class_name : module.path;
  }

  [[nodiscard]] json tensors(const std::vector<Id>& ids) const {
    json list = json::array();
    for (const Id id : std::span(ids).first(std::min(ids.size(), kMaxTensors))) {
      const TensorType& type = trace_.types[graph_.tensors[id].type];
      list.push_back({{"name", graph_.tensors[id].name},
                      {"type", spell_type(type)},
                      {"brief", type.is_dtensor() ? spell_shape(type) + " " + spell_placements(type)
                                                  : spell_shape(type)}});
    }
    return list;
  }

  [[nodiscard]] json node_data(const DiagramBox& box) const {
    const graph::Node& node = graph_.nodes[box.nodes.front()];
    const Context& context = trace_.contexts[node.context];
    std::string title = operator_name(graph_.call_of(node));
    if (node.kind == graph::Node::Kind::kImplicit) title = "implicit redistribute";
    if (node.kind == graph::Node::Kind::kAlias) title = "view";
    if (node.kind == graph::Node::Kind::kMachinery) title = context.agent;
    std::vector<std::string> collectives;
    for (const Id op : node.collectives) {
      const Collective& collective = graph_.collective(op);
      collectives.push_back(fmt::format("{} on {} of {}", spell(collective.kind),
                                        spell_group(trace_.groups[collective.group]),
                                        spell_bytes(collective.bytes)));
    }
    return {{"title", title},
            {"implicit", node.kind == graph::Node::Kind::kImplicit},
            {"traffic", collectives},
            {"inputs", tensors(node.inputs)},
            {"outputs", tensors(node.outputs.empty() ? node.writes : node.outputs)},
            {"outside", tensors(box.outside)},
            {"place", place_data(trace_.location_of_frame(context.frame), places_)}};
  }

  [[nodiscard]] json scope_data(const DiagramBox& box, const std::string& prefix) const {
    const auto [first, last] = std::ranges::minmax(box.scopes);
    Traffic total;
    for (const Id node : box.nodes) {
      for (const Id op : graph_.nodes[node].collectives)
        total += traffic_of(summarize_collective(trace_, op), {});
    }
    std::vector<Id> operands;
    std::ranges::copy_if(box.outside, std::back_inserter(operands),
                         [&](Id tensor) { return !state_.contains(tensor); });
    json traffic = json::array();
    if (total.count > 0) {
      traffic.push_back(fmt::format("{}, {} moved", count_of(total.count, "collective"),
                                    spell_bytes(total.moved)));
    }
    const auto name = [&](Scope scope) {
      const std::string title = title_of(scope);
      return title.starts_with(prefix) ? title.substr(prefix.size()) : title;
    };
    return {
        {"title", first == last ? name(first) : fmt::format("{} to {}", name(first), name(last))},
        {"detail",
         fmt::format("{}, {}",
                     is_module(first) ? trace_.modules[first.second].class_name : "region",
                     count_of(std::ssize(box.nodes), "op"))},
        {"traffic", traffic},
        {"outside", tensors(operands)},
        {"repeats", box.scopes.size()},
        {"opens", key_of(box.opens)}};
  }

  /// Names of modules are shown without `prefix`.
  [[nodiscard]] json column_data(const DiagramColumn& column, const std::string& prefix) const {
    const std::size_t shown = std::min(column.boxes.size(), kMaxBoxes);
    json boxes = json::array();
    for (const DiagramBox& box : std::span(column.boxes).first(shown)) {
      boxes.push_back(box.scopes.empty() ? node_data(box) : scope_data(box, prefix));
      boxes.back()["sources"] = box.sources;
    }
    return {{"phase", spell(column.phase)},
            {"repeats", 1},
            {"boxes", boxes},
            {"hidden", column.boxes.size() - shown}};
  }

  const graph::Graph& graph_;
  const Trace& trace_;
  const Places& places_;
  std::map<Scope, std::string> keys_;
  std::set<Id> state_;  ///< Parameters and buffers, which a module's box does not list.
};

}  // namespace

json graph_data(const ShownRank& rank) {
  try {
    const GraphView view = view_graph(
        rank.target.capture, {.source = GraphSource::kRecorded, .rank = rank.index.trace().rank});
    const auto diagrams = build_diagrams(view.graph);
    const DiagramWriter writer(view.graph, diagrams, rank.places);
    json list = json::array();
    for (const auto& [scope, columns] : diagrams) list.push_back(writer.diagram(scope, columns));
    return {{"notes", view.notes}, {"diagrams", list}};
  } catch (const GraphUnavailable& error) {
    return {{"notes", {error.what()}}, {"diagrams", json::array()}};
  }
}

}  // namespace shardlens::cli
