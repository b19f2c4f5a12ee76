#include <catch2/catch.hpp>

#include "tests/server/lsp/editor.h"

namespace shardlens::testing {
namespace {

using Catch::Contains;

int code_of(const Json& error) { return error.at("code"); }

TEST_CASE_METHOD(Editor, "requests are refused before initialize and after shutdown") {
  CHECK(code_of(request("textDocument/hover", at(0, 0))) == -32002);
  open("x = shard(8)\n");
  CHECK(workspace->buffers.empty());

  CHECK(initialize()["serverInfo"]["name"] == "shardlens");
  CHECK(code_of(request("initialize", parameters)) == -32600);
  CHECK(workspace->targets.size() == 1);

  CHECK(request("shutdown").is_null());
  CHECK(workspace->targets.empty());
  CHECK(code_of(request("textDocument/hover", at(0, 0))) == -32600);
  notify("exit", nullptr);
  CHECK(server->has_exited());
  CHECK(server->exit_status() == 0);
}

TEST_CASE_METHOD(Editor, "exit without shutdown has the status 1") {
  initialize();
  notify("exit", nullptr);
  CHECK(server->has_exited());
  CHECK(server->exit_status() == 1);
}

TEST_CASE_METHOD(Editor, "bad messages get errors and change nothing") {
  start("x = shard(8)\n");
  server->receive({.body = "{"});
  server->receive({.error = "too long"});
  send(Json::array({1}));
  std::vector<int> codes;
  for (auto [each, end] = responses.equal_range(nullptr); each != end; ++each) {
    codes.push_back(code_of(each->second));
  }
  CHECK(codes == std::vector{-32700, -32700, -32600});

  CHECK(code_of(request("no/such")) == -32601);
  CHECK(code_of(request("textDocument/hover", {{"textDocument", 3}})) == -32602);
  CHECK(code_of(command("noSuch")) == -32602);
  CHECK_THAT(command("selectRank", {{"rank", 2}})["message"], Contains("from 0 to 1"));
  CHECK_THAT(command("openGraph", {{"level", "x"}})["message"], Contains("dtensor, local"));
  notify("textDocument/didChange", document());
  notify("$/unknown", nullptr);
  notify("$/cancelRequest", {{"id", 999}});
  send({{"id", 999}, {"result", 1}});

  CHECK(hover(1 << 30, 1 << 30) == "none");
  CHECK_THAT(hover(0), Contains("f32[8]"));
}

TEST_CASE("a reply is sent exactly once") {
  std::vector<Json> sent;
  lsp::Connection connection([&](const std::string& body) { sent.push_back(Json::parse(body)); });
  int expected = 0;
  {
    lsp::Reply reply = connection.reply_to("a");
    lsp::Reply moved = std::move(reply);
    SECTION("dropped") { expected = -32603; }
    SECTION("cancelled") {
      bool told = false;
      moved.on_cancel([&] { told = true; });
      connection.cancel("a");
      moved.send(1);
      CHECK(told);
      expected = -32800;
    }
    SECTION("failed twice") {
      moved.fail("first");
      moved.fail("second");
      connection.cancel("a");
      expected = -32803;
    }
  }
  REQUIRE(sent.size() == 1);
  CHECK(code_of(sent[0]["error"]) == expected);
}

TEST_CASE_METHOD(Editor, "shutdown answers the requests that wait") {
  initialize();
  const int graph = begin("shardlens/graph", nullptr);
  CHECK(answer(graph) == "unanswered");
  request("shutdown");
  CHECK(code_of(answer(graph)) == -32800);
}

TEST_CASE_METHOD(Editor, "a client without capabilities gets only what every client knows") {
  parameters["capabilities"] = Json::object();
  CHECK(initialize()["capabilities"]["positionEncoding"] == "utf-16");
  open("x = shard(8)\nprint(x)\n");
  capture();
  CHECK(request("textDocument/hover", at(0, 0))["contents"]["kind"] == "plaintext");
  for (const Json& message : inbox) CHECK(message["method"] == "textDocument/publishDiagnostics");
  CHECK_THAT(inbox.back()["params"]["diagnostics"][0]["message"],
             Contains("https://example.org/break"));
}

TEST_CASE_METHOD(Editor, "a capture shows its progress once the client has accepted the token") {
  initialize();
  open("x = shard(8)\n");
  workspace->start();
  workspace->callbacks.on_progress(workspace->update.key, {"tiny", "recording rank 0", 1, 4});
  settle();
  CHECK(state() == "capturing");
  CHECK(received("$/progress").empty());

  respond("window/workDoneProgress/create", nullptr);
  workspace->record();
  workspace->finish();
  settle();
  const std::vector<Json> progress = received("$/progress");
  REQUIRE(progress.size() == 2);
  CHECK(progress[0]["value"]["message"] == "recording rank 0");
  CHECK(progress[0]["value"]["percentage"] == 25);
  CHECK(progress[1]["value"]["kind"] == "end");
  CHECK(inbox.back()["params"]["state"] == "current");
}

TEST_CASE_METHOD(Editor, "nothing runs until the user trusts the folder, which is remembered") {
  parameters["initializationOptions"]["trusted"] = GENERATE(Json(false), Json("true"), Json());
  initialize();
  open("x = shard(8)\n");
  CHECK(state() == "untrusted");
  CHECK_THAT(command("validate")["message"], Contains("not trusted"));
  respond("window/showMessageRequest", nullptr);
  open("", "other.py");
  CHECK(workspace->targets.empty());
  CHECK(received("window/showMessageRequest").size() == 1);

  command("capture");
  respond("window/showMessageRequest", received("window/showMessageRequest").at(1)["actions"][0]);
  CHECK(workspace->targets.size() == 1);

  restart();
  initialize();
  CHECK(workspace->targets.size() == 1);
  CHECK(received("window/showMessageRequest").empty());
}

TEST_CASE_METHOD(Editor, "the client's trust does not reach beyond its folders") {
  write("../downloads/shardlens.toml", "[[target]]\nname = 'foreign'\nscript = 'a.py'\n");
  write("../downloads/a.py", "");
  initialize();
  open("", "../downloads/a.py");
  CHECK(workspace->targets.size() == 1);

  command("addTarget", {{"uri", uri("../downloads/a.py")}, {"worldSize", 2}});
  CHECK(workspace->targets.size() == 1);
  CHECK(state() == "untrusted");
}

}  // namespace
}  // namespace shardlens::testing
