#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/cli/report/sections.h"
#include "server/features/overview.h"
#include "server/features/shard_layout.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

using nlohmann::json;

/// Of a dimension that is cut more often, the middle is left out of the picture.
constexpr std::size_t kMaxBands = 12;
constexpr std::size_t kLastBands = 2;

struct Band {
  Interval interval;
  const ShardPiece* piece = nullptr;
};

json dimension_data(const DimensionLayout& layout, std::size_t number, const Mesh& mesh) {
  std::vector<Band> bands;
  int empty = 0;
  for (const ShardPiece& piece : layout.pieces) {
    for (const Interval& interval : piece.intervals) bands.push_back({interval, &piece});
    empty += piece.intervals.empty() ? 1 : 0;
  }
  std::ranges::sort(bands, {}, [](const Band& band) { return band.interval.begin; });
  const std::size_t hidden = bands.size() > kMaxBands ? bands.size() - kMaxBands + 2 : 0;

  json shown = json::array();
  for (std::size_t index = 0; index < bands.size(); ++index) {
    if (hidden > 0 && index + hidden + kLastBands == bands.size()) {
      shown.push_back({{"hidden", hidden}});
      index += hidden;
    }
    const auto& [interval, piece] = bands[index];
    shown.push_back(
        {{"begin", interval.begin}, {"end", interval.end}, {"coordinate", piece->coordinate}});
  }
  std::vector<std::string> axes;
  for (const int axis : layout.axes) axes.push_back(mesh.names[axis]);
  return {{"number", number},
          {"size", layout.size},
          {"axes", axes},
          {"bands", shown},
          {"empty", empty}};
}

/// The two dimensions to draw: those that are cut, else the first ones.
json picture_data(const ParameterFacts& parameter) {
  const std::vector<DimensionLayout> layouts = shard_layout(parameter.type, parameter.mesh);
  std::vector<std::size_t> drawn;
  for (const bool cut : {true, false}) {
    for (std::size_t number = 0; number < layouts.size() && drawn.size() < 2; ++number) {
      if (layouts[number].axes.empty() != cut) drawn.push_back(number);
    }
  }
  std::ranges::sort(drawn);
  json dimensions = json::array();
  for (const std::size_t number : drawn) {
    dimensions.push_back(dimension_data(layouts[number], number, parameter.mesh));
  }
  return dimensions;
}

void add_parameters(const ModuleNode& module, const std::string& path, std::int64_t repeats,
                    json& list) {
  for (const ParameterFacts& parameter : module.parameters) {
    list.push_back(
        {{"name", fmt::format("{}.{}", path, parameter.name)},
         {"repeats", repeats},
         {"shape", spell_shape(parameter.type)},
         {"placements", parameter.placements},
         {"localBytes", parameter.local_bytes},
         {"bytes", parameter.type.bytes()},
         {"dimensions", parameter.type.is_dtensor() ? picture_data(parameter) : json::array()}});
  }
  for (const ModuleNode& child : module.children) {
    add_parameters(
        child, fmt::format("{}.{}", path, child.repeats > 1 ? '[' + child.name + ']' : child.name),
        repeats * child.repeats, list);
  }
}

}  // namespace

json shards_data(const ExpressionIndex& index) {
  const Overview overview = overview_of(index);
  json data = {{"meshes", json::array()}, {"parameters", json::array()}};
  for (const Mesh& mesh : overview.meshes) data["meshes"].push_back(spell_mesh(mesh));
  for (const ModuleNode& root : overview.modules) {
    add_parameters(root, root.name, root.repeats, data["parameters"]);
  }
  return data;
}

}  // namespace shardlens::cli
