#include "server/features/overview.h"

#include <catch2/catch.hpp>

#include "server/features/shard_layout.h"
#include "tests/support/trace_builder.h"

namespace shardlens {
namespace {

using Intervals = std::vector<Interval>;

TEST_CASE("the overview folds layers that are alike and counts what is stored") {
  testing::TraceBuilder run(0, 8);
  const Id tp = run.mesh({{"tp", 4}});
  const Id both = run.mesh({{"dp", 2}, {"tp", 4}});
  run.module("", "CrossEntropyLoss");
  const Id root = run.module("", "Model");
  const Id tied = run.tensor("f32[10]");
  for (const std::string name : {"embed", "head"}) {
    run.module(name, "Linear", root);
    run.role(tied, Role::Kind::kParameter, name + ".weight");
  }
  const Id blocks = run.module("blocks", "ModuleList", root);
  for (const int layer : {10, 8, 9, 11}) {
    const std::string path = "blocks." + std::to_string(layer);
    run.module(path, "Block", blocks);
    const char* placements = layer == 11 ? "S(0) R" : "S(0) S(1)";
    run.role(run.dtensor("f32[8, 8]", both, placements), Role::Kind::kParameter, path + ".weight");
    run.role(run.dtensor("f32[8, 8]", tp, "S(1)"), Role::Kind::kParameter, path + ".weight");
  }

  const Overview overview = overview_of(ExpressionIndex(run.build()));
  REQUIRE(overview.meshes.size() == 1);
  CHECK(overview.meshes[0].shape == std::vector{2, 4});
  REQUIRE(overview.modules.size() == 1);
  const ModuleNode& model = overview.modules[0];
  CHECK(model.name == "Model");
  CHECK(model.local_bytes == 40 + (3 * 32) + 128);
  CHECK(model.global_bytes == 40 + (4 * 256));
  const std::vector<ModuleNode>& layers = model.children.at(2).children;
  REQUIRE(layers.size() == 2);
  CHECK(layers[0].name == "8 to 10");
  CHECK(layers[0].repeats == 3);
  CHECK(layers[0].parameters.at(0).placements == "S(0) on dp, S(1) on tp");
  CHECK(layers[1].name == "11");
}

Placement shard(int dim, int split_factor = 1) {
  return {.kind = Placement::Kind::kShard, .dim = dim, .split_factor = split_factor};
}

std::vector<Intervals> pieces(std::int64_t size, std::vector<int> shape,
                              std::vector<Placement> placements) {
  const auto layout = shard_layout({.shape = {size}, .placements = std::move(placements)},
                                   {.shape = std::move(shape)});
  std::vector<Intervals> found;
  for (const ShardPiece& piece : layout[0].pieces) found.push_back(piece.intervals);
  return found;
}

TEST_CASE("shards are cut as DTensor cuts them") {
  using Pieces = std::vector<Intervals>;
  CHECK(pieces(5, {4}, {shard(0)}) == Pieces{{{0, 2}}, {{2, 4}}, {{4, 5}}, {}});
  CHECK(pieces(5, {4}, {Placement{}}) == Pieces{{{0, 5}}});
  CHECK(pieces(0, {2}, {shard(0)}) == Pieces{{}, {}});
  CHECK(pieces(7, {2, 2}, {shard(0), shard(0)}) == Pieces{{{0, 2}}, {{2, 4}}, {{4, 6}}, {{6, 7}}});
  CHECK(pieces(8, {2}, {shard(0, 2)}) == Pieces{{{0, 2}, {4, 6}}, {{2, 4}, {6, 8}}});
  // FSDP2 over tensor parallelism: the second axis cuts first.
  CHECK(pieces(8, {2, 2}, {shard(0, 2), shard(0)}) ==
        Pieces{{{0, 2}}, {{4, 6}}, {{2, 4}}, {{6, 8}}});
}

TEST_CASE("the smallest shard need not be the last rank's") {
  const TensorType type{.item_bytes = 4, .shape = {7}, .placements = {shard(0), shard(0)}};
  const Mesh mesh{.shape = {2, 3}};
  CHECK(shard_shape(type, mesh, std::vector{1, 2}) == std::vector<std::int64_t>{1});
  CHECK(shard_bytes(type, mesh).smallest == 0);
  CHECK(shard_bytes(type, mesh).largest == 8);
}

TEST_CASE("each axis cuts its own dimension") {
  const TensorType type{.shape = {6, 4, 3}, .placements = {shard(2), Placement{}, shard(0)}};
  const Mesh mesh{.shape = {2, 5, 3}};
  const auto layout = shard_layout(type, mesh);
  CHECK(layout[0].axes == std::vector{2});
  CHECK(layout[1].axes.empty());
  CHECK(layout[2].pieces.at(1).coordinate == std::vector{1});
  CHECK(shard_shape(type, mesh, std::vector{1, 4, 2}) == std::vector<std::int64_t>{2, 4, 1});
}

}  // namespace
}  // namespace shardlens
