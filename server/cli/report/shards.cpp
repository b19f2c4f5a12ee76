#include <algorithm>
#include <optional>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/cli/report/sections.h"
#include "server/features/overview.h"
#include "server/features/rank_map.h"
#include "server/features/shard_layout.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

using nlohmann::json;

/// With a stride, the page can tell any rank's position. Without, it has only the traced rank's.
json axis_data(const Trace& trace, Id group, const std::string& name, int size) {
  json axis = {{"name", name}, {"size", size}, {"stride", 0}, {"position", -1}};
  if (group == kNone) return axis;
  if (const std::optional<RankAxis> regular = axis_of(trace.groups[group], name)) {
    axis["stride"] = regular->stride;
  } else {
    const std::vector<int>& ranks = trace.groups[group].ranks;
    axis["position"] = std::ranges::find(ranks, trace.rank) - ranks.begin();
  }
  return axis;
}

json layout_data(const Trace& trace, const ParameterFacts& parameter, Parts& parts) {
  json data = {{"axes", json::array()}, {"dimensions", json::array()}};
  if (const auto& flat = parameter.flat) {
    const Group& group = trace.groups[flat->group];
    data["axes"].push_back(
        axis_data(trace, flat->group, spell_group(group), static_cast<int>(group.ranks.size())));
    data["dimensions"].push_back({{"size", parameter.type.elements()},
                                  {"axes", json::array({0})},
                                  {"flat", {{"offset", flat->offset}, {"shard", flat->shard}}}});
  }
  if (!parameter.type.is_dtensor()) return data;
  const Mesh& mesh = parameter.mesh;
  for (std::size_t axis = 0; axis < mesh.shape.size(); ++axis) {
    data["axes"].push_back(axis_data(trace, mesh.groups.empty() ? kNone : mesh.groups[axis],
                                     mesh.names[axis], mesh.shape[axis]));
  }
  for (const DimensionLayout& layout : shard_layout(parameter.type, mesh)) {
    json pieces = json::array();
    for (const ShardPiece& piece : layout.pieces) {
      pieces.push_back(json::array());
      for (const auto& [begin, end] : piece.intervals) pieces.back().push_back({begin, end});
    }
    data["dimensions"].push_back(
        {{"size", layout.size}, {"axes", layout.axes}, {"pieces", parts.add(pieces)}});
  }
  return data;
}

void add_parameters(const Trace& trace, const ModuleNode& module, const std::string& path,
                    std::int64_t repeats, Parts& parts, json& list) {
  for (const ParameterFacts& parameter : module.parameters) {
    list.push_back({{"name", fmt::format("{}.{}", path, parameter.name)},
                    {"repeats", repeats},
                    {"shape", spell_shape(parameter.type)},
                    {"placements", parameter.placements},
                    {"itemBytes", parameter.type.item_bytes},
                    {"bytes", parameter.type.bytes()}});
    list.back().update(layout_data(trace, parameter, parts));
  }
  for (const ModuleNode& child : module.children) {
    // What a wrapper such as FSDP1's holds has its class for a name, and the wrapper's path.
    const std::string name = child.repeats > 1 ? '[' + child.name + ']' : child.name;
    add_parameters(trace, child,
                   child.path == module.path ? path : fmt::format("{}.{}", path, name),
                   repeats * child.repeats, parts, list);
  }
}

}  // namespace

json shards_data(const ShownRank& rank, Parts& parts) {
  const Overview overview = overview_of(rank.index);
  json data = {{"meshes", json::array()}, {"parameters", json::array()}};
  for (const Mesh& mesh : overview.meshes) data["meshes"].push_back(spell_mesh(mesh));
  for (const ModuleNode& root : overview.modules) {
    add_parameters(rank.index.trace(), root, root.name, root.repeats, parts, data["parameters"]);
  }
  return data;
}

}  // namespace shardlens::cli
