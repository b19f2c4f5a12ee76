#include "server/features/hover.h"

#include <catch2/catch.hpp>
#include <fmt/format.h>

#include "server/features/inlay_hints.h"
#include "tests/support/trace_builder.h"

namespace shardlens {
namespace {

using Catch::Contains;
using testing::TraceBuilder;

/// A run of one file on a mesh with the axis `tp`.
struct Script : TraceBuilder {
  explicit Script(std::string text, int ranks = 8) : TraceBuilder(0, ranks) {
    file("/p/model.py", std::move(text));
    tp = mesh({{"tp", ranks}});
  }

  std::optional<Hover> facts(std::string_view snippet, int skip = 0) {
    const Point point = trace.ranges[range(snippet, skip)].range.begin;
    return hover_at(ExpressionIndex(build()), "/p/model.py", point);
  }

  std::string hover(std::string_view snippet, int skip = 0) {
    const auto found = facts(snippet, skip);
    return found ? render_plain_text(*found) : "none";
  }

  void seen_as(Sighting::Subject subject, std::string_view snippet, Id id) {
    seen(snippet, id);
    trace.sightings.back().subject = subject;
  }

  std::vector<std::string> hints() {
    std::vector<std::string> labels;
    const ExpressionIndex index(build());
    for (const InlayHint& hint : inlay_hints(index, "/p/model.py")) {
      labels.push_back(std::string(index.file("/p/model.py")->document.slice(hint.range)) + " " +
                       render_label(hint));
    }
    return labels;
  }

  Id tp = kNone;
};

TEST_CASE("a line that ran in 32 layers is summarised") {
  Script run("normed = norm(x)\n");
  for (int layer = 0; layer < 32; ++layer) {
    run.module("blocks." + std::to_string(layer), "Block");
    const Id normed = run.dtensor("bf16[1, 8192, 4096]", run.tp, "S(1)");
    run.seen("normed", normed);
    run.gradient(normed, run.dtensor("bf16[1, 8192, 4096]", run.tp, "S(1)"));
  }
  CHECK(render_markdown(*run.facts("normed"), {.links = {{"open in graph", "command:open"}}}) ==
        R"(```shardlens
normed: DTensor(bf16[1, 8192, 4096], S(1))
tp (8)   Shard(1)     local bf16[1, 1024, 4096], 8 MiB on each rank
gradient S(1)
```
same in blocks.0 to blocks.31 · [open in graph](command:open))");
  CHECK_THAT(render_plain_text(*run.facts("normed"), {.caveat = Caveat::kStale}),
             Catch::StartsWith("stale"));
  CHECK(run.hints() == std::vector<std::string>{"normed bf16[1, 8192, 4096] S(1)"});
  CHECK(run.hover("norm(") == "none");
  CHECK(run.hover("=") == "none");
}

TEST_CASE("runs that differ are told apart") {
  Script run("def f(x): pass\nf(q)\nf(k)\n");
  SECTION("by module") {
    for (int layer = 0; layer < 12; ++layer) {
      run.module("blocks." + std::to_string(layer), "Block");
      run.seen("x", run.dtensor("f32[8]", run.tp, layer == 3 ? "R" : "S(0)"));
    }
    CHECK_THAT(run.hover("x"),
               Contains("each rank\nin blocks.0 to blocks.2, blocks.4 to blocks.11") &&
                   Catch::EndsWith("each rank\nin blocks.3"));
    CHECK(run.hints() == std::vector<std::string>{"x f32[8] S(0) | f32[8] R"});
  }
  SECTION("by caller") {
    run.at("f(q)");
    run.seen("x", run.tensor("f32[2, 64]"));
    run.at("f(k)");
    run.seen("x", run.tensor("f32[2, 32]"));
    CHECK(run.facts("x")->tensors[0].where == "called from line 2");
    CHECK(run.facts("x")->tensors[1].where == "called from line 3");
    CHECK(run.hints() == std::vector<std::string>{"x f32[2, 64|32]"});
  }
  SECTION("by the gradient, where both have one") {
    for (const char* gradient : {"R", "", "P(sum)"}) {
      const Id x = run.dtensor("f32[8]", run.tp, "R");
      run.seen("x", x);
      if (*gradient != 0) run.gradient(x, run.dtensor("f32[8]", run.tp, gradient));
    }
    CHECK_THAT(run.hover("x"), Contains("gradient R\nat first, 2 times") &&
                                   Contains("gradient P(sum)\nlater, once"));
  }
  SECTION("up to a limit") {
    for (int size = 1; size <= 50; ++size) run.seen("x", run.tensor(fmt::format("f32[{}]", size)));
    CHECK_THAT(run.hover("x"), Catch::EndsWith("and 38 more"));
  }
  SECTION("by the parameters that they are, a row each when there are many") {
    for (const int size : {8, 16, 8, 24, 32}) {
      const Id weight = run.dtensor(fmt::format("f32[{}]", size), run.tp, "S(0)");
      run.role(weight, Role::Kind::kParameter, fmt::format("w{}", run.trace.roles.size()));
      run.seen("x", weight);
    }
    CHECK(run.hover("x") == R"(x:
DTensor(f32[8], S(0)) on tp   local f32[1]  w0 and 1 more
DTensor(f32[16], S(0)) on tp  local f32[2]  w1
DTensor(f32[24], S(0)) on tp  local f32[3]  w3
DTensor(f32[32], S(0)) on tp  local f32[4]  w4)");
  }
}

TEST_CASE("each axis is named, and uneven shards are said to be") {
  Script run("w\n");
  run.seen("w", run.dtensor("f32[5, 8]", run.mesh({{"dp", 2}, {"tp", 4}}), "S(0) P(sum)"));
  CHECK(run.hover("w") == R"(w: DTensor(f32[5, 8], S(0)P(sum))
dp (2)   Shard(0)
tp (4)   Partial(sum)
local    f32[3, 8], 96 B on rank 0; uneven: 64 B to 96 B)");
}

TEST_CASE("collectives count for the expression and for its callers") {
  Script run("y = a @ b\nz = (outer\n  .layer(y))\nreduce(z)\n");
  const Id a = run.dtensor("f32[16, 16]", run.tp, "S(0)");
  run.at("a @ b", 0, run.at("layer(y)"));
  for (int layer = 0; layer < 2; ++layer) {
    run.enter("aten.mm.default", {a});
    run.leave({run.redistribute(a, "R")});
  }
  run.seen("a @ b", a);
  run.context.phase = Phase::kBackward;
  run.redistribute(run.dtensor("f32[16, 16]", run.tp, "P(sum)"), "S(0)");
  run.at("reduce(z)");
  run.collective(CollectiveKind::kAllReduce, run.group(run.tp), run.tensor("f32[2]"), "f32[2]");

  const std::string caused =
      "forward  all_gather on tp      1 KiB, 2 times, implicit\n"
      "backward reduce_scatter on tp  1 KiB";
  CHECK_THAT(run.hover("@"), Catch::StartsWith("a @ b: DTensor") && Catch::EndsWith(caused));
  CHECK(run.hover("layer") == "outer.layer(y)\n" + caused);
  CHECK(run.hover("reduce") == "reduce(z)\nbackward all_reduce on tp  8 B");
  CHECK(run.facts("@")->op == 0);
  CHECK_THAT(run.hover("y"), Catch::StartsWith("y: DTensor") && Catch::EndsWith(caused));
  CHECK(run.hover("z") == "z\n" + caused);
  CHECK(run.hints() == std::vector<std::string>{"y f32[16, 16] S(0)", "a @ b all_gather on tp",
                                                "reduce(z) backward all_reduce on tp"});
}

TEST_CASE("a returned expression has a hint, and a long one is shortened") {
  const std::string sum = "x + self.feed_forward(self.feed_forward_norm(x), mask)";
  Script run("def f(): return " + sum + "\ndef g(): return y\n");
  run.seen(sum, run.tensor("f32[2]"));
  run.seen("y", run.tensor("f32[2]"));
  CHECK(run.hints() == std::vector{sum + " f32[2]"});
  CHECK(run.facts("+")->expression == "x + self.feed_forward(...)");
}

TEST_CASE("a plain tensor names the DTensor that it came from") {
  Script run("shard = d.to_local()\ntwice = shard * 2\nreduce(twice)\nsummed\n");
  run.at("d.to_local()");
  const Id shard = run.to_local(run.dtensor("f32[16]", run.tp, "S(0)"));
  run.seen("shard", shard);
  const Id twice = run.op("aten.mul.Tensor", {shard}, "f32[2]");
  run.seen("twice", twice);
  run.at("reduce(twice)");
  run.add_op({.kind = Call::Kind::kCollective,
              .writes = {0},
              .collective = Collective{.group = run.group(run.tp)}},
             {twice}, {});
  run.seen("summed", twice);

  CHECK(run.hover("shard") == R"(shard: f32[2]
plain    8 B on rank 0
origin   the local part of DTensor(f32[16], S(0)) on tp)");
  CHECK_THAT(run.hover("twice"),
             Contains("computed from the local part of DTensor(f32[16], S(0)) on tp, line 1"));
  CHECK_THAT(run.hover("summed"), !Contains("DTensor"));
  CHECK(run.hints() == std::vector<std::string>{"shard f32[2] local of S(0)", "twice f32[2] local",
                                                "reduce(twice) barrier on tp"});
}

TEST_CASE(
    "a local tensor that is read directly names its DTensor, and one that was wrapped does not") {
  Script run("wrapped\ninner\n");
  const Id wrapped = run.op("aten.ones.default", {}, "f32[2]");
  run.enter("dtensor.from_local", {wrapped});
  const Id dtensor = run.dtensor("f32[16]", run.tp, "S(0)", wrapped);
  run.leave({dtensor});
  run.seen("wrapped", wrapped);
  run.seen("inner", run.local(run.dtensor_op("aten.neg.default", {dtensor}, "f32[16]", "S(0)")));
  CHECK_THAT(run.hover("wrapped"), !Contains("DTensor"));
  CHECK_THAT(run.hover("inner"), Contains("the local part of DTensor(f32[16], S(0))"));
}

TEST_CASE("a target holds what the right side held") {
  Script run("cache[0] = kept = (f(x))\nif (n := g(x)): a, b = h(x)\n");
  for (const char* call : {"f(x)", "g(x)", "h(x)"}) run.seen(call, run.tensor("f32[2]"));
  CHECK(run.hints() == std::vector<std::string>{"cache[0] f32[2]", "kept f32[2]", "n f32[2]"});
}

TEST_CASE("a module shows its parameters, and a mesh its axes") {
  Script run("self.up(x)\nmesh\n");
  const Id up = run.module("up", "Linear", run.module("", "Model"));
  run.role(run.dtensor("f32[16, 4]", run.tp, "S(0)"), Role::Kind::kParameter, "up.weight");
  run.seen_as(Sighting::Subject::kModule, "self.up", up);
  run.seen_as(Sighting::Subject::kMesh, "mesh", run.tp);
  CHECK(run.hover("up") ==
        "self.up: Linear, 32 B on rank 0\nweight  f32[16, 4]  S(0) on tp\nat up");
  CHECK(run.hover("mesh") == "mesh: DeviceMesh(tp=8) on cuda\ntp (8)  rank 0 is at 0");

  run.seen("self.up(x)", run.tensor("f32[2]"));
  CHECK_THAT(run.hover("up"), Catch::StartsWith("self.up(x): f32[2]") && Contains("S(0) on tp"));
}

TEST_CASE("hints follow annotations, and leave containers out") {
  Script run("def f(x: Tensor, pair): pass\n");
  run.seen("x", run.tensor("i64[3]"));
  run.seen("pair", run.tensor("f32[3]"));
  run.trace.sightings.back().label = "[0]";
  CHECK(run.hints() == std::vector<std::string>{"x: Tensor i64[3]"});
  CHECK_THAT(run.hover("pair"), Catch::StartsWith("pair[0]: f32[3]"));
}

TEST_CASE("the user's text stays text in Markdown") {
  Script run("x\n");
  for (int time = 0; time < 2; ++time) {
    run.module("[a](command:b) <i>", "Block");
    run.seen("x", run.tensor("f32[1]"));
    run.trace.sightings.back().label = "['\n```\n[c](d)']";
  }
  const std::string markdown = render_markdown(*run.facts("x"));
  CHECK_THAT(markdown, Catch::StartsWith("````shardlens\nx[' ``` [c](d)']: f32[1]\n"));
  CHECK_THAT(markdown, Catch::EndsWith(R"(same in \[a\]\(command\:b\) \<i\>)"));
}

}  // namespace
}  // namespace shardlens
