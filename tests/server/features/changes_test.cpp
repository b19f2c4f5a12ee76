#include "server/features/changes.h"

#include <catch2/catch.hpp>

#include "server/features/rank_costs.h"
#include "tests/server/analysis/captures.h"

namespace shardlens::testing {
namespace {

/// A run in which each of these expressions gathers a tensor of its type.
RunFigures gathering(const std::map<std::string, std::string>& types,
                     Trace::Ending ending = Trace::Ending::kFinished) {
  TraceBuilder run(0, 2);
  run.file("/p/train.py", "a(x)\nb(x)\nc(x)\nd(x)\n");
  const Id mesh = run.mesh({{"tp", 2}});
  for (const auto& [code, type] : types) {
    run.at(code);
    run.redistribute(run.dtensor(type, mesh, "S(0)"), "R");
  }
  Trace trace = *run.build();
  trace.ending = ending;
  return figures_of(trace, measure_rank(trace, {}));
}

Lines texts_of(const Listing& listing) {
  Lines texts;
  for (const ListingLine& line : listing) texts.push_back(line.text);
  return texts;
}

TEST_CASE("changes list the calls that are new, resized and gone, and the memory") {
  const RunFigures before =
      gathering({{"a(x)", "f32[256]"}, {"b(x)", "f32[1024]"}, {"d(x)", "f32[16]"}});
  const Listing changes = list_changes(
      before, gathering({{"b(x)", "f32[512]"}, {"c(x)", "f32[2048]"}, {"d(x)", "f32[16]"}}));
  const Lines texts = texts_of(changes);
  CHECK(Lines(texts.begin(), texts.begin() + 4) ==
        Lines{"collectives on tp: 3 -> 3 calls, moving 2.5 KiB -> 5 KiB (+2.5 KiB)",
              "  + 1 forward all_gather on tp, 8 KiB each, by `c(x)`  # train.py:3",
              "  ~ 1 forward all_gather on tp, 4 KiB -> 2 KiB each, by `b(x)`  # train.py:2",
              "  - 1 forward all_gather on tp, 1 KiB each, by `a(x)`"});
  CHECK(changes.at(1).location.range.begin.line == 3);
  CHECK_THAT(texts.at(4), Catch::StartsWith("peak memory:") && Catch::Contains("(+"));
  CHECK(list_changes(before, before).front().text == "collectives: as before");
}

TEST_CASE("a run that stopped early does not pass for an improvement") {
  const RunFigures whole = gathering({{"a(x)", "f32[256]"}});
  const RunFigures cut = gathering({}, Trace::Ending::kNotYet);
  CHECK(texts_of(list_changes(whole, cut)) == Lines{"not compared: the run has not ended"});
  CHECK(texts_of(list_changes(cut, whole)) ==
        Lines{"not compared: in the commit, the run has not ended"});
}

}  // namespace
}  // namespace shardlens::testing
