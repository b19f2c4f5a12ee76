#include "server/trace/notation.h"

#include <catch2/catch.hpp>

#include "server/trace/nesting.h"
#include "tests/support/trace_builder.h"

namespace shardlens {
namespace {

using testing::TraceBuilder;

TEST_CASE("types are spelled as PyTorch prints them") {
  TraceBuilder run(5, 8);
  const Id mesh = run.mesh({{"dp", 2}, {"tp", 4}});
  const Id x = run.dtensor("bf16[8, 32]", mesh, "S(0) P(sum)");
  const TensorType& type = run.trace.type_of(x);
  CHECK(spell_type(type) == "DTensor(bf16[8, 32], S(0)P(sum))");
  CHECK(spell_placements_on_axes(run.trace, type) == "S(0) on dp, P(sum) on tp");
  CHECK(spell_long(type.placements[0]) == "Shard(0)");
  CHECK(spell_long(type.placements[1]) == "Partial(sum)");
  CHECK(spell_type(run.trace.type_of(run.local(x))) == "bf16[4, 32]");
  CHECK(spell_mesh(run.trace.meshes[mesh]) == "(dp=2, tp=4)");
  CHECK(spell_shape({.dtype = "f32", .shape = {4, 8}, .symbols = {"s0", ""}}) == "f32[s0, 8]");
  CHECK(spell_shape({.dtype = "f32"}) == "f32[]");
}

TEST_CASE("an unnamed group is spelled by its ranks") {
  CHECK(spell_group({"tp", {0, 1}}) == "tp");
  CHECK(spell_group({"", {0, 2}}) == "ranks 0,2");
  CHECK(spell_group({"", {0, 2, 4, 6, 8, 10, 12, 14, 16}}) == "ranks 0,2,...,16");
}

TEST_CASE("bytes get a binary unit and at most one decimal") {
  CHECK(spell_bytes(0) == "0 B");
  CHECK(spell_bytes(1023) == "1023 B");
  CHECK(spell_bytes(8 << 20) == "8 MiB");
  CHECK(spell_bytes((1 << 20) - 1) == "1 MiB");
  CHECK(spell_bytes(3 << 29) == "1.5 GiB");
}

TEST_CASE("a collective is implicit only inside an op on DTensors") {
  TraceBuilder run;
  const Id x = run.dtensor("f32[8]", run.mesh({{"tp", 2}}), "S(0)");
  run.redistribute(x, "R");
  const Id softmax = run.enter("aten._softmax.default", {x});
  run.leave({run.redistribute(x, "R")});
  const auto trace = run.build();

  CHECK_FALSE(is_implicit(*trace, trace->ops[1]));
  CHECK(is_implicit(*trace, trace->ops[softmax + 2]));
  CHECK(outermost(*trace, softmax + 2) == softmax);
}

}  // namespace
}  // namespace shardlens
