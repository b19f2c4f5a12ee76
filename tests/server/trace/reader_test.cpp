#include "server/trace/reader.h"

#include <cmath>
#include <string>
#include <utility>

#include <catch2/catch.hpp>

#include "server/trace/notation.h"

namespace shardlens {
namespace {

constexpr const char* kDefinitions = R"json(
["begin", {"rank": 1, "world_size": 2, "torch": "2.14.1"}]
["file", {"path": "/p/train.py", "text": "y = x * 2\n"}]
["range", 0, 1, 4, 1, 9]
["frame", 0, "<module>", -1]
["module", {"id": 0, "path": "", "class": "Linear", "parent": -1, "forward": -1}]
["context", 0, 0, -1, "forward", 0, "", false]
["group", {"name": "tp", "ranks": [0, 1]}]
["mesh", {"device": "cuda", "names": ["tp"], "shape": [2], "coordinate": [1], "groups": [0]}]
["type", {"dtype": "f32", "item_bytes": 4, "shape": [4], "strides": [1]}]
["type", {"dtype": "f32", "item_bytes": 4, "shape": [8], "strides": [1], "mesh": 0, "placements": [{"kind": "shard", "text": "S(0)", "dim": 0}]}]
["call", {"name": "aten.mul.Tensor", "kind": "compute", "names": ["self", "other"], "args": [{"tensor": 0}, 2], "kwargs": {"alpha": {"float": "-inf"}}, "writes": []}]
["storage", 16]
["value", 0, 0, 0, -1, 1]
["value", 1, 0, 0, 0, 1]
)json";

constexpr const char* kOpenOp = R"json(
["enter", 0, 0, -1, [1]]
["storage", 16]
["value", 0, 1, 0, -1, 0]
["op", 0, 0, -1, [0], [2]]
)json";

constexpr const char* kRest = R"json(
["value", 1, 1, 0, 2, 0]
["leave", [3]]
["fact", {"kind": "limit", "frame": 0, "message": "m", "count": 2, "hints": ["a"], "late": true}]
["mark", "forward"]
["end", "finished"]
)json";

TEST_CASE("records become tables") {
  const auto trace = read_trace(std::string(kDefinitions) + kOpenOp + kRest);
  CHECK(trace->rank == 1);
  CHECK(trace->ending == Trace::Ending::kFinished);
  REQUIRE(trace->ops.size() == 2);
  const Op& outer = trace->ops[0];
  CHECK((outer.compound && !outer.failed && outer.end == 2));
  CHECK(trace->ops[1].parent == 0);
  CHECK(spell_type(trace->type_of(trace->outputs(outer)[0])) == "DTensor(f32[8], S(0))");
  CHECK(trace->values[2].producer == 1);
  CHECK(trace->values[3].producer == 0);
  CHECK(trace->values[0].made_up);
  CHECK(trace->location_of(outer) == Location{"/p/train.py", {{1, 4}, {1, 9}}});

  const auto& arguments = trace->calls[0].arguments;
  CHECK(arguments.at(1) ==
        Argument{.kind = Argument::Kind::kInteger, .name = "other", .integer = 2});
  CHECK((arguments.at(2).keyword && std::isinf(arguments.at(2).real)));

  const Fact& fact = trace->facts.at(0);
  CHECK((fact.text("message") == "m" && fact.number("count") == 2 && fact.flag("late")));
  CHECK((fact.list("hints").size() == 1 && fact.text("count").empty() && !fact.flag("absent")));
}

TEST_CASE("storages are on the GPU and ops on the default stream, unless their records say more") {
  const auto trace = read_trace(std::string(kDefinitions) + R"(["storage", 8, true]
["context", 0, 0, -1, "forward", 0, "", false, 3]
)");
  CHECK((!trace->storages.at(0).on_host && trace->storages.at(1).on_host));
  CHECK((trace->contexts.at(0).stream == 0 && trace->contexts.at(1).stream == 3));
}

TEST_CASE("a snapshot counts open ops as failed, and never changes") {
  TraceReader reader;
  reader.add_lines(std::string(kDefinitions) + kOpenOp);
  const auto early = reader.snapshot();
  CHECK(reader.snapshot() == early);
  CHECK_FALSE(reader.take_mark());

  reader.add_lines(kRest);
  CHECK((early->ops[0].failed && early->ops[0].end == 2 && early->values.size() == 3));
  CHECK_FALSE(reader.snapshot()->ops[0].failed);
  CHECK(reader.take_mark() == "forward");
  CHECK_FALSE(reader.take_mark());
  CHECK(reader.ended());
}

TEST_CASE("a bad record is named, and changes nothing") {
  const auto [record, cause] = GENERATE(table<std::string, std::string>({
      {R"(["op", 0, 0, -1, [0], [9]])", "`outputs` refers to 9"},
      {R"(["op", 0, 0, -1, [], []])", "the call refers to 1"},
      {R"(["op", 0, 0, 0, [0], []])", "`origin` refers to 0"},
      {R"(["op", -1, 0, -1, [0], []])", "`call` must not be -1"},
      {R"(["op", 0, 0])", "takes 5 fields"},
      {R"(["leave", []])", "follows no `enter`"},
      {R"(["value", 1, 0, 0, -1, 0])", "must be given for a DTensor"},
      {R"(["storage", 18446744073709551615])", "outside 0 to"},
      {R"(["frame", 0, "f", 1])", "`caller` refers to 1"},
      {R"(["seen", 0, 0, "mesh", 1, ""])", "`id` refers to 1"},
      {R"(["module", {"id": 0, "path": "", "class": "", "parent": 0, "forward": -1}])", "ancestor"},
      {R"(["context", 0, 0, -1, "later", 0, "", false])", "unknown value `later`"},
      {R"(["fact", {"kind": "limit", "detail": {}}])", "`detail` must be an array"},
      {R"(["begin", {}])", "must be the first record"},
      {R"(["nonsense"])", "no known tag"},
      {R"(["op", )", "not a JSON array"},
  }));
  TraceReader reader;
  reader.add_lines(kDefinitions);
  CHECK_THROWS_WITH(reader.add_lines(record),
                    Catch::StartsWith("record 15 ") && Catch::Contains(cause));
  const auto trace = reader.snapshot();
  CHECK((trace->ops.empty() && trace->operands.empty() && trace->values.size() == 2));
}

TEST_CASE("a trace has a limit to its length") {
  TraceReader reader(3);
  CHECK_THROWS_AS(reader.add_lines(kDefinitions), TraceTooLong);
  CHECK(reader.snapshot()->ranges.size() == 1);
}

}  // namespace
}  // namespace shardlens
