#include <fstream>

#include <catch2/catch.hpp>

#include "server/workspace/folders.h"
#include "tests/server/lsp/editor.h"

namespace shardlens::testing {
namespace {

using Catch::Contains;

/// Two targets of `train.py` and one of `eval.py`, in an editor that tells which file is in view.
struct ThreeTargets : Editor {
  ThreeTargets() {
    parameters["capabilities"]["experimental"]["didFocus"] = true;
    write("eval.py", "");
    write("shardlens.toml", R"([[target]]
name = "tiny"
script = "train.py"
world-size = 2

[[target]]
name = "big"
script = "train.py"

[[target]]
name = "eval"
script = "eval.py"
world-size = 2
)");
  }

  void focus(const std::string& name) {
    notify("shardlens/didFocus", {{"textDocument", {{"uri", uri(name)}}}});
  }
  std::string shown() {
    const Json status = request("shardlens/status");
    return fmt::format("{} {}", status["target"].get<std::string>(), status["rank"].get<int>());
  }
  std::string content(const Json& document) {
    return request("workspace/textDocumentContent", {{"uri", document}}).at("text");
  }
};

TEST_CASE_METHOD(ThreeTargets, "the file in view decides the target, and no other file does") {
  start("x = shard(8)\n");
  focus("train.py");
  open("x = shard(4)\n", "eval.py");
  CHECK(shown() == "tiny 0");
  focus("eval.py");
  CHECK(shown() == "eval 0");
  replace("x = shard(16)\n");
  focus("notes.py");
  CHECK(shown() == "eval 0");

  command("selectRank", {{"rank", 1}, {"textDocument", document()["textDocument"]}});
  CHECK(shown() == "tiny 1");
}

TEST_CASE_METHOD(ThreeTargets, "a file may come into view before it is opened") {
  initialize();
  focus("eval.py");
  open("", "eval.py");
  CHECK(shown() == "eval 0");
}

TEST_CASE_METHOD(ThreeTargets, "a validation names its target") {
  start("x = shard(8)\n");
  const int id = begin_command("validate");
  workspace->update.capture.validation = TraceBuilder().build();
  workspace->finish();
  settle();
  CHECK(answer(id)["target"] == "tiny");
}

TEST_CASE_METHOD(ThreeTargets, "the next server has the target and each target's rank") {
  const std::string chosen = GENERATE("big", "eval");
  start("");
  focus("train.py");
  command("selectRank", {{"rank", 1}});
  command("selectTarget", {{"target", chosen}});
  restart();
  initialize();
  open("");
  focus("train.py");
  CHECK(shown() == chosen + " 0");
  command("selectTarget", {{"target", "tiny"}});
  CHECK(shown() == "tiny 1");

  SECTION("unless the rank is gone") {
    command("editTarget", {{"worldSize", 1}});
    restart();
  }
  SECTION("or what was kept is damaged") {
    std::ofstream(state_folder() / "choices-1.json") << "[{\"target\": 1";
    restart();
  }
  initialize();
  CHECK(shown() == "tiny 0");
}

TEST_CASE_METHOD(ThreeTargets,
                 "nothing of another rank is shown while the chosen one is recorded") {
  start("x = gather(8)\n");
  const Json graph = request("shardlens/graph").at("uri");
  const Json pinned = request("shardlens/graph", {{"rank", 0}}).at("uri");
  command("selectRank", {{"coordinate", {{"tp", 1}}}});
  CHECK(hover(0) == "none");
  CHECK(request("shardlens/overview").is_null());
  CHECK(content(graph) == "# waiting for the graph of tiny, rank 1\n");
  workspace->record(1);
  workspace->finish();
  settle();
  CHECK(request("shardlens/overview")["rank"] == 1);
  CHECK_THAT(content(graph), Contains("graph of tiny, rank 1"));
  CHECK_THAT(content(pinned), Contains("graph of tiny, rank 0"));

  CHECK(command("selectRank", {{"coordinate", {{"tp", 2}}}})["message"] == "`tp` goes from 0 to 1");
  CHECK_THAT(command("selectRank", {{"coordinate", {{"stage", 1}}}})["message"],
             Contains("stage 1"));
  CHECK(command("selectRank", {{"coordinate", {{"tp", "x"}}}})["code"] == -32602);
}

TEST_CASE_METHOD(ThreeTargets, "the next server prints an open graph again") {
  start("x = shard(8)\n");
  const Json graph = request("shardlens/graph", {{"level", "local"}}).at("uri");
  const Json output = command("openOutput").at("uri");
  restart();
  initialize();
  CHECK_THAT(content(graph), Contains("waiting"));
  CHECK(content(output).empty());
  open("x = shard(16)\n");
  capture();
  CHECK_THAT(content(graph), Contains("local level") && Contains("f32[8]"));
  CHECK(request("workspace/textDocumentContent", {{"uri", "shardlens:/graph/sideways.shardlens"}})
            .contains("code"));
}

TEST_CASE_METHOD(ThreeTargets,
                 "a graph keeps the options of the one in view, but for those named") {
  start("x = shard(8)\n");
  const auto open_from = [&](const Json& shown, Json options) {
    options["from"]["textDocument"]["uri"] = shown;
    return request("shardlens/graph", options).at("uri").get<std::string>();
  };
  const Json bucket = request("shardlens/graph", {{"pass", "bucket"}}).at("uri");
  CHECK_THAT(open_from(bucket, {{"part", "forward"}}),
             Catch::EndsWith("/forward.local.bucket.shardlens"));
  CHECK_THAT(open_from(bucket, {{"level", "dtensor"}}), Catch::EndsWith("/joint.shardlens"));
  CHECK_THAT(open_from(bucket, {{"pass", "none"}}), Catch::EndsWith("/joint.local.shardlens"));
}

TEST_CASE_METHOD(ThreeTargets, "a comparison needs a Git checkout") {
  start("x = shard(8)\n");
  CHECK_THAT(command("compareWithCommit")["message"], Contains("not in a Git checkout"));
  CHECK(workspace->targets.size() == 1);
}

}  // namespace
}  // namespace shardlens::testing
