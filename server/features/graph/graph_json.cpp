#include <algorithm>
#include <map>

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
using SpellPath = std::function<std::string(const std::string&)>;
using graph::Graph;

constexpr int kFormatVersion = 1;

std::string text_of(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Json json_of(const graph::Communication& measured) {
  return {{"collectives", measured.calls},
          {"largest_bytes", measured.largest_call},
          {"all_gathers", measured.all_gathers},
          {"overlapped_all_gathers", measured.overlapped},
          {"peak_bytes_in_flight", measured.peak_in_flight}};
}

class JsonWriter {
 public:
  JsonWriter(const Graph& graph, const SpellPath& spell_path)
      : graph_(graph), trace_(*graph.trace), text_(graph), spell_path_(spell_path) {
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

  /// Equal calls of one line make a row, as they do for `check`.
  [[nodiscard]] Json collective_rows() const {
    Json rows = Json::array();
    std::map<std::string, std::size_t> known;
    for (const graph::Node& node : graph_.nodes) {
      const Context& context = trace_.contexts[node.context];
      for (Json row : collectives(node)) {
        row["phase"] = spell(context.phase);
        row.update(place(trace_.location_of_frame(context.frame)));
        const auto [entry, is_new] = known.try_emplace(text_of(row), rows.size());
        if (is_new) {
          rows.emplace_back(std::move(row))["count"] = 0;
        }
        rows[entry->second]["count"] = rows[entry->second]["count"].get<int>() + 1;
      }
    }
    return rows;
  }

  /// Null fields for a location without a file.
  [[nodiscard]] Json place(const Location& location) const {
    Json out{{"file", nullptr},
             {"line", nullptr},
             {"column", nullptr},
             {"end_line", nullptr},
             {"end_column", nullptr}};
    const auto file = std::ranges::find(trace_.files, location.file, &SourceFile::path);
    if (file != trace_.files.end()) {
      const LineIndex& lines = files_[file - trace_.files.begin()];
      out.update({{"file", spell_path_(location.file)},
                  {"line", location.range.begin.line},
                  {"column", lines.character_column(location.range.begin)},
                  {"end_line", location.range.end.line},
                  {"end_column", lines.character_column(location.range.end)}});
    }
    return out;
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
    Json out{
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
        {"prefetched", node.prefetched}};
    out.update(place(trace_.location_of_frame(context.frame)));
    return out;
  }

  const Graph& graph_;
  const Trace& trace_;
  NodeText text_;
  const SpellPath& spell_path_;
  std::vector<LineIndex> files_;
};

}  // namespace

std::string render_graph_json(const GraphView& view, const SpellPath& spell_path) {
  const JsonWriter writer(view.graph, spell_path);
  Json out{{"version", kFormatVersion},
           {"complete", view.complete},
           {"target", view.target},
           {"rank", view.graph.trace->rank},
           {"world_size", view.graph.trace->world_size},
           {"level", graph_wording::spell(view.options.level)},
           {"part", graph_wording::spell(view.options.part)},
           {"source", view.options.source == GraphSource::kExported ? "exported" : "recorded"},
           {"path", view.path},
           {"diagnostics", Json::array()},
           {"notes", view.notes},
           {"pass", nullptr},
           {"collectives", writer.collective_rows()}};
  for (const FailedPath& failed : view.failed_paths) {
    Json diagnostic{{"rule", "export-failure"},
                    {"severity", "note"},
                    {"path", failed.path.empty() ? Json() : Json(failed.path)},
                    {"message", failed.message},
                    {"help", Json::array({failed.help})}};
    diagnostic.update(writer.place(failed.location));
    out["diagnostics"].push_back(std::move(diagnostic));
  }
  if (view.pass_summary) {
    out["pass"] = {{"name", graph_wording::spell(view.options.pass)},
                   {"before", json_of(view.pass_summary->before)},
                   {"after", json_of(view.pass_summary->after)},
                   {"agreeing_ranks", view.pass_summary->agreeing_ranks}};
  }
  writer.write(out);
  out["subgraphs"] = Json::array();
  for (const Graph& subgraph : view.subgraphs) {
    JsonWriter(subgraph, spell_path)
        .write(out["subgraphs"].emplace_back(Json{{"name", subgraph.name}}));
  }
  return text_of(out) + '\n';
}

}  // namespace shardlens
