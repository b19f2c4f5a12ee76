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
    }
  });
  const Trace& trace = *capture.ranks.at(0);
  const Analysis analysis = analyze(capture, {});
  const std::vector<ModuleCost> costs = module_costs(trace, analysis, {}, capture.script);
  REQUIRE(costs.size() == 2);
  CHECK(lens_titles(costs[0]) ==
        Lines{"2 instances · 2 collectives a step · tp: 2 KiB forward · about 14 µs",
              "6 KiB on each rank: parameters 2 KiB, activations 4 KiB"});
  CHECK(lens_titles(costs[1]).back().starts_with("peak 6 KiB on each rank"));
  CHECK(module_costs(trace, analysis, {}, "/p/other.py").empty());
}

}  // namespace
}  // namespace shardlens::testing
