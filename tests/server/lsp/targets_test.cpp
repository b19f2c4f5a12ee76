#include <fstream>

#include <catch2/catch.hpp>

#include "protocol/uri.h"
#include "tests/server/lsp/editor.h"

namespace shardlens::testing {
namespace {

namespace fs = std::filesystem;
using Catch::Contains;
using Catch::VectorContains;
using Strings = std::vector<std::string>;

std::string target_table(const std::string& name, const std::string& script, int world_size = 2) {
  return fmt::format("[[target]]\nname = '{}'\nscript = '{}'\nworld-size = {}\n", name, script,
                     world_size);
}

Strings captured(const Editor& editor) {
  Strings names;
  for (const auto& [key, request] : editor.workspace->targets) names.push_back(request.target.name);
  return names;
}

void look_at_disk(Editor& editor) {
  editor.server->look_at_disk();
  editor.settle();
}

std::string read(const fs::path& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string content(Editor& editor, const Json& uri) {
  return editor.request("workspace/textDocumentContent", {{"uri", uri}}).at("text");
}

TEST_CASE_METHOD(Editor, "the first target runs, and others when they are opened or chosen") {
  write("eval.py", "");
  write("shardlens.toml", target_table("tiny", "train.py") + target_table("big", "train.py") +
                              target_table("eval", "eval.py"));
  initialize();
  CHECK(captured(*this) == Strings{"tiny"});
  open("");
  open("", "eval.py");
  CHECK(captured(*this) == Strings{"tiny", "eval"});
  CHECK(request("shardlens/status")["target"] == "eval");

  command("selectTarget", {{"target", "big"}});
  CHECK(captured(*this) == Strings{"eval", "big"});
  CHECK(request("shardlens/status")["target"] == "big");
  notify("textDocument/didClose", {{"textDocument", {{"uri", uri("eval.py")}}}});
  CHECK(captured(*this) == Strings{"big"});
}

TEST_CASE_METHOD(Editor, "each workspace folder has its own targets") {
  write("../second/shardlens.toml", target_table("tiny", "b.py"));
  initialize();
  const Json second = Json::array({{{"uri", uri("../second")}, {"name", "second"}}});
  notify("workspace/didChangeWorkspaceFolders",
         {{"event", {{"added", second}, {"removed", Json::array()}}}});
  CHECK(workspace->targets.size() == 2);
  CHECK(request("shardlens/status")["targets"][1]["name"] == "second/tiny");
  notify("workspace/didChangeWorkspaceFolders",
         {{"event", {{"added", Json::array()}, {"removed", second}}}});
  CHECK(workspace->targets.size() == 1);
}

TEST_CASE_METHOD(Editor, "files are named as the client names them, through a symbolic link too") {
  fs::create_directory_symlink(folder, folder.parent_path() / "link");
  folder = folder.parent_path() / "link";
  parameters["rootUri"] = uri_of_path(folder.string()) + "/";
  start("x = shard(8)\nprint(x)\n");
  CHECK(diagnostics() == Strings{"1 graph-break"});

  Json other_spelling = at(0, 0);
  other_spelling["textDocument"]["uri"] = "file:" + fs::canonical(folder / "train.py").string();
  CHECK(request("textDocument/hover", other_spelling).contains("contents"));

  write("train.py", "\nx = shard(8)\nprint(x)\n");
  notify("textDocument/didClose", document());
  CHECK(diagnostics() == Strings{"2 graph-break"});
}

TEST_CASE_METHOD(Editor, "changes on disk are seen without the client's help") {
  start("x = shard(8)\n");
  look_at_disk(*this);
  workspace->calls.clear();
  write("train.py", "changed");
  look_at_disk(*this);
  look_at_disk(*this);
  CHECK(workspace->calls == Strings{"changed " + (folder / "train.py").string()});

  write("shardlens.toml", target_table("tiny", "train.py", 16));
  look_at_disk(*this);
  CHECK(workspace->targets.begin()->second.target.world_size == 16);
  CHECK_THAT(hover(0), Contains("stale", Catch::CaseSensitive::No));
  capture();

  write("shardlens.toml", target_table("tiny", "train.py") + "wordl-size = 2\n");
  look_at_disk(*this);
  CHECK(diagnostics("shardlens.toml") == Strings{"4 capture-failure"});
  CHECK(state() == "failed");
  CHECK_THAT(hover(0), Contains("f32[8]"));

  fs::remove(folder / "shardlens.toml");
  look_at_disk(*this);
  CHECK(diagnostics("shardlens.toml").empty());
  CHECK(state() == "unconfigured");
}

TEST_CASE_METHOD(Editor, "a data file makes results stale only once the capture depends on it") {
  start("x = shard(8)\n");
  workspace->update.files = {folder / "data.json"};
  workspace->finish();
  begin_command("validate");
  write("data.json", "{}");
  look_at_disk(*this);
  look_at_disk(*this);
  CHECK_THAT(hover(0), !Contains("stale"));

  workspace->callbacks.on_data_changed(workspace->update.key);
  settle();
  CHECK_THAT(hover(0), Contains("stale"));
  capture();
  CHECK_THAT(hover(0), !Contains("stale"));
}

TEST_CASE_METHOD(Editor, "a missing interpreter is reported at the target, until it is changed") {
  parameters["initializationOptions"]["python"] = "/no/such/python";
  initialize();
  CHECK(diagnostics("shardlens.toml") == Strings{"0 capture-failure"});
  notify("workspace/didChangeConfiguration",
         {{"settings", {{"shardlens", {{"python", "/bin/sh"}}}}}});
  CHECK(diagnostics("shardlens.toml").empty());
  CHECK(captured(*this) == Strings{"tiny"});
}

TEST_CASE_METHOD(Editor, "any client can capture a script that is not configured") {
  const std::string script = "import torch.distributed as dist\ndist.init_process_group()\n";
  fs::remove(folder / "shardlens.toml");
  write("jobs/run.py", script);
  parameters["capabilities"].erase("experimental");
  initialize();
  open(script, "jobs/run.py");
  const Json lens =
      request("textDocument/codeLens", {{"textDocument", {{"uri", uri("jobs/run.py")}}}}).at(0);
  const int id = begin("workspace/executeCommand", lens["command"]);
  CHECK(answer(id) == "unanswered");
  respond("window/showMessageRequest", {{"title", "4"}});
  CHECK(answer(id).is_null());
  CHECK_THAT(read(folder / "shardlens.toml"),
             Contains("jobs/run.py") && Contains("world-size = 4"));
  CHECK(workspace->targets.size() == 1);
}

TEST_CASE_METHOD(Editor, "a chosen rank is recorded if it was not, after each edit too") {
  start("x = shard(8)\n");
  for (int round = 0; round < 2; ++round) {
    workspace->calls.clear();
    round == 0 ? void(command("selectRank", {{"rank", 1}})) : capture();
    CHECK(workspace->calls == Strings{"rank 1"});
    workspace->record(1);
    workspace->finish();
    settle();
    CHECK(request("shardlens/overview")["meshes"][0]["coordinate"] == Json::array({1}));
    CHECK(state() == "current");
  }
}

TEST_CASE_METHOD(Editor, "the overview lists collectives by size, and a tensor has its shards") {
  start("x = gather(8)\ny = gather(64)\nz = shard(5)\n");
  const Json collectives = request("shardlens/overview")["collectives"];
  CHECK(collectives.at(0)["bytes"] == 256);
  CHECK(collectives.at(0)["location"]["range"]["start"]["line"] == 1);
  const Json pieces = request("shardlens/shards", at(2, 0))["tensors"][0]["layout"][0]["pieces"];
  CHECK(pieces.at(1)["intervals"] == Json::parse("[[3, 5]]"));
}

TEST_CASE_METHOD(Editor, "the graph leads to the source and back, and follows an edit") {
  start("x = shard(8)\ny = gather(4)\n");
  const Json graph = request("shardlens/graph", at(1, 5));
  CHECK_THAT(content(*this, graph.at("uri")), Contains("DTensor(f32[8], S(0))"));
  const Json inside = {{"textDocument", {{"uri", graph["uri"]}}},
                       {"position", graph["nodes"].at(0)["range"]["start"]}};
  edit({{0, 0}, {0, 0}}, "\n");
  CHECK(request("textDocument/definition", inside)["range"]["start"] == Json(Position{2, 4}));
  CHECK(request("textDocument/hover", inside).contains("contents"));
  CHECK_FALSE(request("textDocument/semanticTokens/full", inside)["data"].empty());
  CHECK_FALSE(request("textDocument/foldingRange", inside).empty());
  CHECK_FALSE(request("textDocument/documentSymbol", inside).empty());
  CHECK(request("textDocument/definition", at(1, 0)).is_null());

  replace("x = shard(16)\n");
  capture();
  CHECK(received("workspace/textDocumentContent/refresh").size() == 1);
  CHECK_THAT(content(*this, graph["uri"]), Contains("f32[16]"));

  notify("textDocument/didClose", inside);
  replace("x = shard(32)\n");
  capture();
  CHECK(received("workspace/textDocumentContent/refresh").size() == 1);
}

TEST_CASE_METHOD(Editor,
                 "without virtual documents the graph is a read-only file that goes at the end") {
  parameters["capabilities"]["workspace"].erase("textDocumentContent");
  start("x = shard(8)\n");
  command("openGraph", at(0, 5));
  const Json shown = received("window/showDocument").at(0);
  const fs::path file = *path_of_uri(shown["uri"].get<std::string>());
  CHECK(shown.contains("selection"));
  CHECK(fs::status(file).permissions() == fs::perms::owner_read);
  replace("x = shard(16)\n");
  capture();
  CHECK_THAT(read(file), Contains("f32[16]"));
  restart();
  CHECK_FALSE(fs::exists(file));
}

TEST_CASE_METHOD(Editor, "an exported graph is asked for once, and its absence explained") {
  start("x = shard(8)\n");
  const int id = begin("shardlens/graph", {{"source", "exported"}});
  CHECK(answer(id) == "unanswered");
  workspace->finish();
  settle();
  CHECK_THAT(answer(id).at("message"), Contains("export"));
  CHECK(std::ranges::count(workspace->calls, "export 0") == 1);
}

TEST_CASE_METHOD(Editor, "the script's output is a document that follows the capture") {
  start("x = shard(8)\n");
  const Json uri = command("openOutput").at("uri");
  workspace->update.capture.output = "step 0\n";
  workspace->finish();
  settle();
  CHECK(content(*this, uri) == "step 0\n");
}

TEST_CASE_METHOD(Editor, "a validation waits for the capture, and can be stopped") {
  start("x = shard(8)\n");
  workspace->start();
  workspace->record();
  const int id = begin_command("validate", {{"backend", "gloo"}});
  CHECK_THAT(workspace->calls, !VectorContains<std::string>("validate gloo"));
  workspace->finish();
  settle();
  CHECK_THAT(workspace->calls, VectorContains<std::string>("validate gloo"));
  CHECK_THAT(command("validate")["message"], Contains("already running"));
  CHECK(state() == "validating");

  SECTION("by the request's id") {
    notify("$/cancelRequest", {{"id", id}});
    CHECK(workspace->calls.back() == "cancel");
    CHECK(answer(id)["code"] == -32800);
  }
  SECTION("by its progress bar") {
    for (const Json& params : received("window/workDoneProgress/create")) {
      notify("window/workDoneProgress/cancel", params);
    }
    CHECK(workspace->calls.back() == "cancel");
    CHECK(answer(id)["code"] == -32800);
  }
  SECTION("by an edit") {
    replace("x = shard(16)\n");
    CHECK_THAT(answer(id)["message"], Contains("code changed"));
  }
  SECTION("one that compared nothing has not passed") {
    workspace->update.capture.validation = TraceBuilder().build();
    workspace->finish();
    settle();
    CHECK(answer(id)["passed"] == false);
  }
}

}  // namespace
}  // namespace shardlens::testing
