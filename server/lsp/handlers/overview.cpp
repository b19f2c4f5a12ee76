// `shardlens/overview` and `shardlens/shards`.

#include <algorithm>
#include <array>
#include <utility>

#include <nlohmann/json.hpp>

#include "server/features/shard_layout.h"
#include "server/lsp/handlers/hover.h"
#include "server/lsp/routes.h"
#include "server/trace/notation.h"

namespace shardlens::lsp {
namespace {

Json mesh_json(const Mesh& mesh) {
  return {{"device", mesh.device},
          {"names", mesh.names},
          {"shape", mesh.shape},
          {"coordinate", mesh.coordinate}};
}

Json axis_json(const Placement& placement) {
  Json axis = {{"kind", "replicate"}, {"text", placement.text}, {"dim", nullptr}};
  if (placement.kind == Placement::Kind::kPartial) axis["kind"] = "partial";
  if (placement.kind == Placement::Kind::kShard)
    axis.update({{"kind", "shard"}, {"dim", placement.dim}});
  return axis;
}

Json tensor_json(const std::string& name, const TensorType& type, const Mesh& mesh) {
  Json axes = Json::array();
  for (const Placement& placement : type.placements) axes.push_back(axis_json(placement));
  return {{"name", name},           {"type", spell_type(type)},
          {"dtype", type.dtype},    {"itemBytes", type.item_bytes},
          {"shape", type.shape},    {"mesh", type.is_dtensor() ? mesh_json(mesh) : Json()},
          {"axes", std::move(axes)}};
}

Json tensor_with_layout(const std::string& name, const TensorType& type, const Mesh& mesh) {
  Json tensor = tensor_json(name, type, mesh);
  Json& layout = tensor["layout"] = Json::array();
  for (const DimensionLayout& dimension : shard_layout(type, mesh)) {
    Json pieces = Json::array();
    for (const ShardPiece& piece : dimension.pieces) {
      Json intervals = Json::array();
      for (const Interval& each : piece.intervals) intervals.push_back({each.begin, each.end});
      pieces.push_back({{"coordinate", piece.coordinate}, {"intervals", std::move(intervals)}});
    }
    layout.push_back(
        {{"size", dimension.size}, {"axes", dimension.axes}, {"pieces", std::move(pieces)}});
  }
  return tensor;
}

Json modules_json(const Session& session, const Provenance& provenance,
                  const std::vector<ModuleNode>& modules) {
  Json result = Json::array();
  for (const ModuleNode& module : modules) {
    Json parameters = Json::array();
    for (const ParameterFacts& parameter : module.parameters) {
      parameters.push_back(tensor_json(parameter.name, parameter.type, parameter.mesh));
      parameters.back().update({{"buffer", parameter.buffer},
                                {"placements", parameter.placements},
                                {"localBytes", parameter.local_bytes}});
    }
    result.push_back(
        {{"name", module.name},
         {"path", module.path},
         {"className", module.class_name},
         {"repeats", module.repeats},
         {"location", session.location_json(session.sources.place(provenance, module.location))},
         {"localBytes", module.local_bytes},
         {"globalBytes", module.global_bytes},
         {"parameters", std::move(parameters)},
         {"children", modules_json(session, provenance, module.children)}});
  }
  return result;
}

Json collectives_json(const Session& session, const TraceView& view) {
  Json result = Json::array();
  std::vector<CollectiveSummary> rows = view.collectives;
  std::ranges::stable_sort(rows, std::greater(),
                           [](const CollectiveSummary& row) { return row.count * row.bytes; });
  for (const CollectiveSummary& row : rows) {
    const std::optional<Place> place = session.sources.place(view.provenance, row.location);
    result.push_back({{"kind", spell(row.kind)},
                      {"axis", row.axis},
                      {"phase", spell_time(row)},
                      {"implicit", row.implicit},
                      {"module", row.module},
                      {"count", row.count},
                      {"bytes", row.bytes},
                      {"location", session.location_json(place)}});
  }
  return result;
}

const TraceView* current_view(const Session& session) {
  const ActiveTarget* target = session.targets.active_current();
  return target != nullptr ? target->views().fullest() : nullptr;
}

Json overview(Session& session, const Json& /*params*/) {
  const TraceView* view = current_view(session);
  if (view == nullptr) return nullptr;
  const ActiveTarget& target = session.current_target();
  Json meshes = Json::array();
  for (const Mesh& mesh : view->overview.meshes) meshes.push_back(mesh_json(mesh));
  return {{"target", session.targets.current()->name},
          {"rank", target.rank()},
          {"stale", target.is_outdated(view->provenance)},
          {"meshes", std::move(meshes)},
          {"modules", modules_json(session, view->provenance, view->overview.modules)},
          {"collectives", collectives_json(session, *view)}};
}

void add_parameter(const std::string& owner, const ParameterFacts& parameter, Json& tensors) {
  if (!parameter.type.is_dtensor()) return;
  const std::string name = owner.empty() ? parameter.name : owner + "." + parameter.name;
  tensors.push_back(tensor_with_layout(name, parameter.type, parameter.mesh));
}

void find_parameter(const std::vector<ModuleNode>& modules, const std::string& path,
                    const std::string& name, Json& tensors) {
  for (const ModuleNode& module : modules) {
    for (const ParameterFacts& parameter : module.parameters) {
      if (module.path == path && parameter.name == name) add_parameter(path, parameter, tensors);
    }
    find_parameter(module.children, path, name, tensors);
  }
}

Json shards(Session& session, const Json& params) {
  Json tensors = Json::array();
  bool stale = false;
  const ActiveTarget* target = session.targets.active_current();
  if (params.contains("parameter")) {
    const TraceView* view = current_view(session);
    if (view == nullptr) return nullptr;
    stale = session.current_target().is_outdated(view->provenance);
    find_parameter(view->overview.modules, params.at("module"), params.at("parameter"), tensors);
  } else if (const std::optional<FoundHover> found = find_hover(session, params)) {
    stale = found->caveat == Caveat::kStale;
    target = session.targets.running(session.path_in(params));
    for (const TensorFacts& tensor : found->hover.tensors) {
      const std::string name = found->hover.expression + tensor.label;
      if (tensor.type.is_dtensor()) {
        tensors.push_back(tensor_with_layout(name, tensor.type, tensor.mesh));
      } else if (tensor.source && tensor.source->is_shard) {
        tensors.push_back(tensor_with_layout(name, tensor.source->type, tensor.source->mesh));
      }
    }
  }
  if (tensors.empty()) return nullptr;
  return {{"target", target->target().name},
          {"rank", target->rank()},
          {"stale", stale},
          {"tensors", std::move(tensors)}};
}

}  // namespace

void add_overview(Routes& routes) {
  routes.requests.insert({{"shardlens/overview", overview}, {"shardlens/shards", shards}});
}

}  // namespace shardlens::lsp
