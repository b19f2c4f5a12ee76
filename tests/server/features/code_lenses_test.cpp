#include "server/features/code_lenses.h"

#include <catch2/catch.hpp>

#include "tests/server/analysis/captures.h"

namespace shardlens::testing {
namespace {

TEST_CASE("a lens sums the instances of a module, and the root's shows the peak") {
  const std::string text = "def forward(block): ...\ndef forward(model): ...\n";
  const Capture capture = capture_of(text, [](TraceBuilder& run, Id mesh) {
    const Id root = run.module("", "Model");
    run.trace.modules[root].forward = run.range("def forward(model)");
    for (const char* path : {"blocks.0", "blocks.1"}) {
      const Id block = run.module(path, "Block", root);
      run.trace.modules[block].forward = run.range("def forward(block)");
      const Id weight = run.dtensor("f32[512]", mesh, "S(0)");
      run.redistribute(run.role(weight, Role::Kind::kParameter, path), "R");
      run.op("aten.ones.default", {}, "f32[512]", Call::Kind::kFactory);
    }
  });
  const Trace& trace = *capture.ranks.at(0);
  const Analysis analysis = analyze(capture, {});
  const std::vector<ModuleCost> costs = module_costs(trace, analysis, {}, capture.script);
  REQUIRE(costs.size() == 2);
  const std::vector<CostLens> lenses = cost_lenses(costs[0], 0);
  REQUIRE(lenses.size() == 2);
  CHECK(Lines{lenses[0].title, lenses[1].title} ==
        Lines{"all 2: 2 collectives move 2 KiB", "6 KiB on rank 0"});
  CHECK(Lines{lenses[0].detail, lenses[1].detail} ==
        Lines{"2 instances · 2 collectives a step · tp: 2 KiB forward · about 14 µs",
              "6 KiB on rank 0: parameters 2 KiB, activations 4 KiB"});
  CHECK(cost_lenses(costs[1], 0).back().title == "peak 10 KiB on rank 0");
  CHECK(module_costs(trace, analysis, {}, "/p/other.py").empty());
}

}  // namespace
}  // namespace shardlens::testing
