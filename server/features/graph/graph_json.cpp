#include <nlohmann/json.hpp>

#include "protocol/line_index.h"
#include "server/analysis/graph/outline.h"
#include "server/features/graph/graph_view.h"
#include "server/features/graph/node_text.h"
#include "server/features/graph/wording.h"
#include "server/trace/nesting.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using Json = nlohmann::ordered_json;
using graph::Graph;

constexpr int kFormatVersion = 1;

class JsonWriter {
 public:
  explicit JsonWriter(const Graph& graph) : graph_(graph), trace_(*graph.trace), text_(graph) {
    for (const SourceFile& file : trace_.files) {
      files_.emplace_back(file.text);
    }
  }

  void write(Json& out) const {
    out["inputs"] = ports(graph_.inputs);
    out["nodes"] = Json::array();
    for (const graph::Node& each : graph_.nodes) {
      out["nodes"].push_back(node(each));
    }
    out["saved"] = ports(graph_.saved);
    out["outputs"] = ports(graph_.outputs);
  }

 private:
  [[nodiscard]] Json tensor(Id id) const {
    const graph::Tensor& shown = graph_.tensors[id];
    const TensorType& type = trace_.types[shown.type];
    Json out{{"name", graph_.qualified_name(id)},
             {"type", spell_type(type)},
             {"dtype", type.dtype},
             {"shape", type.shape},
             {"placements", nullptr}};
    for (std::size_t dim = 0; dim < type.symbols.size(); ++dim) {
      if (!type.symbols[dim].empty()) {
        out["shape"][dim] = type.symbols[dim];
      }
    }
    const TensorType& global = shown.placed == kNone ? type : trace_.types[shown.placed];
    for (std::size_t axis = 0; axis < global.placements.size(); ++axis) {
      out["placements"][trace_.meshes[global.mesh].names[axis]] = global.placements[axis].text;
    }
    return out;
  }

  [[nodiscard]] Json ports(const std::vector<graph::Port>& list) const {
    Json out = Json::array();
    for (const graph::Port& port : list) {
      Json& entry = out.emplace_back(tensor(port.tensor));
      entry["role"] = graph_wording::spell_role(port);
      if (port.role == Role::Kind::kSaved) {
        entry["bytes"] = port.bytes;
      } else if (!port.name.empty()) {
        entry["as"] = port.name;
      }
    }
    return out;
  }

  [[nodiscard]] Json names(const std::vector<Id>& tensors) const {
    Json out = Json::array();
    for (const Id id : tensors) {
      out.push_back(graph_.qualified_name(id));
    }
    return out;
  }

  [[nodiscard]] Json collectives(const graph::Node& node) const {
    Json out = Json::array();
    for (const Id op : node.collectives) {
      const Collective& call = graph_.collective(op);
      const bool bucket = node.kind == graph::Node::Kind::kBucket;
      out.push_back({{"kind", spell(call.kind)},
                     {"axis", spell_group(trace_.groups[call.group])},
                     {"implicit", is_implicit(trace_, trace_.ops[op])},
                     {"bytes", bucket ? graph_.bytes_of(node) : call.bytes}});
      if (bucket) {
        break;
      }
    }
    return out;
  }

  [[nodiscard]] Json source(Id frame) const {
    if (frame == kNone) {
      return nullptr;
    }
    const auto& [file, range] = trace_.ranges[trace_.frames[frame].range];
    return {{"file", trace_.files[file].path},
            {"line", range.begin.line},
            {"column", files_[file].character_column(range.begin)},
            {"end_line", range.end.line},
            {"end_column", files_[file].character_column(range.end)}};
  }

  [[nodiscard]] Json node(const graph::Node& node) const {
    const Context& context = trace_.contexts[node.context];
    Json outputs = Json::array();
    for (const Id output : node.outputs) {
      outputs.push_back(tensor(output));
    }
    std::vector<std::string> regions;
    bool inductor = false;
    for (Id region = context.region; region != kNone; region = trace_.regions[region].parent) {
      regions.insert(regions.begin(), trace_.regions[region].name);
      inductor = inductor || graph::is_marked_for_inductor(trace_.regions[region]);
    }
    return {
        {"op", graph_wording::operator_name(graph_, node)},
        {"call", text_.call_text(node)},
        {"phase", spell(context.phase)},
        {"inputs", names(node.inputs)},
        {"writes", names(node.writes)},
        {"outputs", std::move(outputs)},
        {"collectives", collectives(node)},
        {"module", context.module == kNone ? Json() : Json(trace_.modules[context.module].path)},
        {"regions", regions},
        {"inductor", inductor},
        {"recomputed", context.recompute},
        {"source", source(context.frame)}};
  }

  const Graph& graph_;
  const Trace& trace_;
  NodeText text_;
  std::vector<LineIndex> files_;
};

}  // namespace

std::string render_graph_json(const GraphView& view) {
  Json out{{"version", kFormatVersion},
           {"complete", view.complete},
           {"target", view.target},
           {"rank", view.graph.trace->rank},
           {"world_size", view.graph.trace->world_size},
           {"level", graph_wording::spell(view.options.level)},
           {"part", graph_wording::spell(view.options.part)},
           {"source", view.options.source == GraphSource::kExported ? "exported" : "recorded"},
           {"path", view.path},
           {"failed_paths", Json::array()},
           {"notes", view.notes},
           {"pass", nullptr},
           {"collectives", Json::array()}};
  for (const FailedPath& failed : view.failed_paths) {
    out["failed_paths"].push_back({{"path", failed.path}, {"message", failed.message}});
  }
  if (view.options.pass != graph::Pass::kNone) {
    out["pass"]["name"] = graph_wording::spell(view.options.pass);
  }
  for (const PassRow& row : view.pass_summary) {
    out["pass"]["summary"].push_back(
        {{"what", row.what}, {"before", row.before}, {"after", row.after}});
  }
  for (const graph::CollectiveTotal& total : graph::total_collectives(view.graph)) {
    out["collectives"].push_back({{"phase", spell(total.phase)},
                                  {"axis", total.axis},
                                  {"kind", spell(total.kind)},
                                  {"count", total.count},
                                  {"total_bytes", total.bytes}});
  }
  JsonWriter(view.graph).write(out);
  out["subgraphs"] = Json::array();
  for (const Graph& subgraph : view.subgraphs) {
    JsonWriter(subgraph).write(out["subgraphs"].emplace_back(Json{{"name", subgraph.name}}));
  }
  return out.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n';
}

}  // namespace shardlens
