#include <algorithm>
#include <random>

#include <catch2/catch.hpp>

#include "tests/server/lsp/editor.h"

namespace shardlens::testing {
namespace {

using Catch::Contains;
using Strings = std::vector<std::string>;

const auto kStale = Contains("stale", Catch::CaseSensitive::No);

TEST_CASE_METHOD(Editor, "results move with the text and are stale until the next capture") {
  start("x = shard(8)\nprint(x)\n");
  CHECK_THAT(hover(0), Contains("DTensor(f32[8], S(0))") && !kStale);
  CHECK(hover(0, 1) == hover(0));
  CHECK(hover(0, 3) == "none");

  edit({{0, 0}, {0, 0}}, "# only a comment\n");
  CHECK_THAT(hover(1), Contains("f32[8]") && !kStale);
  CHECK(diagnostics() == Strings{"2 graph-break"});
  CHECK(state() == "current");

  edit({{1, 10}, {1, 11}}, "16");
  CHECK_THAT(hover(1), Contains("f32[8]") && kStale);
  CHECK(request("textDocument/inlayHint", whole_document())[0]["label"] == "f32[8] S(0)?");
  CHECK(diagnostics() == Strings{"2 graph-break stale"});

  const std::size_t refreshes = received("workspace/inlayHint/refresh").size();
  capture();
  CHECK_THAT(hover(1), Contains("f32[16]") && !kStale);
  CHECK(received("workspace/inlayHint/refresh").size() > refreshes);
  const Json hint = request("textDocument/inlayHint", whole_document())[0];
  CHECK(hint["label"] == "f32[16] S(0)");
  CHECK(hint["position"] == Json(Position{1, 1}));

  notify("workspace/didChangeConfiguration",
         {{"settings", {{"shardlens", {{"inlayHints", false}}}}}});
  CHECK(request("textDocument/inlayHint", whole_document()).empty());
}

TEST_CASE_METHOD(Editor, "a capture that ends after a further edit is stale at once") {
  start("x = shard(8)\n");
  replace("x = shard(16)\n");
  workspace->start();
  replace("x = shard(32)\n");
  workspace->record();
  settle();
  CHECK_THAT(hover(0), Contains("f32[16]") && kStale);
}

TEST_CASE_METHOD(Editor, "requests do not wait for the analysis") {
  start("x = shard(8)\n");
  replace("x = shard(16)\n");
  hold_background = true;
  capture();
  CHECK_THAT(hover(0), Contains("f32[8]") && kStale);
  CHECK(state() == "capturing");
  hold_background = false;
  settle();
  CHECK_THAT(hover(0), Contains("f32[16]"));
}

TEST_CASE_METHOD(Editor, "half-typed code keeps the last results") {
  start("x = shard(8)\nprint(x)\n");
  replace("x = shard(8)\nprint(x)\ny = shard(\n");
  capture();
  CHECK_THAT(hover(0), Contains("f32[8]") && kStale);
  CHECK(diagnostics() == Strings{"1 graph-break stale"});
  CHECK(state() == "stale");
}

TEST_CASE_METHOD(Editor, "a syntax error is shown when there is nothing to keep") {
  start("y = shard(\n");
  CHECK(diagnostics() == Strings{"0 runtime-error"});
  CHECK(state() == "failed");
}

TEST_CASE_METHOD(Editor,
                 "a run that raises answers for what it reached, the last good one for the rest") {
  start("x = shard(8)\ny = shard(4)\nprint(y)\n");
  replace("x = shard(16)\nboom()\ny = shard(4)\nprint(y)\n");
  capture();
  CHECK_THAT(hover(0), Contains("f32[16]") && !kStale);
  CHECK_THAT(hover(2), Contains("f32[4]") && kStale);
  CHECK(diagnostics() == Strings{"1 runtime-error", "3 graph-break stale"});
  CHECK(request("shardlens/status")["message"] == "ValueError: it went wrong");

  replace("x = shard(16)\n");
  capture();
  CHECK(diagnostics().empty());
}

TEST_CASE_METHOD(Editor, "a finding stays until its stage has run again") {
  start("x = gather(8)\nprint(x)\n");
  CHECK(diagnostics() == Strings{"0 implicit-collective", "1 graph-break"});
  inbox.clear();

  replace("y = shard(2)\nx = gather(8)\nprint(x)\n");
  workspace->start();
  workspace->record();
  settle();
  CHECK(diagnostics() == Strings{"1 implicit-collective", "2 graph-break stale"});
  workspace->find_breaks();
  workspace->finish();
  settle();
  CHECK(diagnostics() == Strings{"1 implicit-collective", "2 graph-break"});
  for (const Json& params : received("textDocument/publishDiagnostics")) {
    CHECK(params["diagnostics"].size() == 2);
    CHECK(params["version"] == version);
  }
}

TEST_CASE_METHOD(Editor, "diagnostics are pushed to a client that takes them, and can be pulled") {
  Json& capabilities = parameters["capabilities"];
  capabilities["textDocument"]["diagnostic"] = Json::object();
  capabilities["workspace"]["diagnostics"]["refreshSupport"] = true;
  const bool only_pulls = GENERATE(false, true);
  if (only_pulls) capabilities["textDocument"].erase("publishDiagnostics");

  CHECK(initialize()["capabilities"].contains("diagnosticProvider") == only_pulls);
  open("x = shard(8)\nprint(x)\n");
  CHECK(request("textDocument/diagnostic", document())["items"].empty());
  capture();
  CHECK(request("textDocument/diagnostic", document())["items"].at(0)["code"] == "graph-break");
  CHECK(received("textDocument/publishDiagnostics").empty() == only_pulls);
  CHECK(received("workspace/diagnostic/refresh").empty() != only_pulls);
}

TEST_CASE_METHOD(Editor, "a failure of the capture is explained once, and clears") {
  initialize();
  open("x = shard(8)\n");
  for (int attempt = 0; attempt < 2; ++attempt) {
    workspace->start();
    workspace->update.capture.failures = {{"torch is not installed", "pip install torch"}};
    workspace->finish();
    settle();
  }
  CHECK(diagnostics() == Strings{"0 capture-failure"});
  CHECK(state() == "failed");
  REQUIRE(received("window/showMessage").size() == 1);
  CHECK_THAT(received("window/showMessage")[0]["message"], Contains("pip install torch"));
  capture();
  CHECK(diagnostics().empty());
}

TEST_CASE_METHOD(Editor, "a quick fix moves with the text, and goes when its code is edited") {
  start("x = shard(8)\nprint(x)\n");
  edit({{0, 0}, {0, 0}}, "\n\n");
  const Json actions = request("textDocument/codeAction", whole_document());
  REQUIRE_FALSE(actions.empty());
  const Json& fix = actions.back()["edit"]["changes"][uri()].at(0);
  CHECK_THAT(fix["newText"], Contains("shardlens: ignore[graph-break]"));
  CHECK(fix["range"]["start"]["line"] == 3);

  edit({{3, 6}, {3, 7}}, "1, 2");
  CHECK(request("textDocument/codeAction", whole_document()).empty());
}

TEST_CASE_METHOD(Editor, "positions count in the encoding that the client prefers") {
  const auto [encoding, column] =
      GENERATE(table<std::string, int>({{"utf-8", 10}, {"utf-16", 7}, {"utf-32", 6}}));
  parameters["capabilities"]["general"]["positionEncodings"] = {"utf-7", encoding, "utf-16"};
  start("\r\n'é😀'; x = shard(8)\r\n");
  CHECK(request("textDocument/hover", at(1, column))["range"] ==
        Json(PositionRange{{1, column}, {1, column + 1}}));
  edit({{1, column}, {1, column + 1}}, "z");
  CHECK(workspace->buffers.begin()->second == "\r\n'é😀'; z = shard(8)\r\n");
}

TEST_CASE_METHOD(Editor, "a file over the size limit is refused, and followed again below it") {
  start("x = shard(8)\n");
  edit({{1, 0}, {1, 0}}, std::string(lsp::kMaxSourceBytes, '#'));
  CHECK_THAT(received("window/showMessage").at(0)["message"], Contains("limit of 4 MiB"));
  CHECK(workspace->buffers.empty());
  CHECK(hover(0) == "none");
  edit({{1, 0}, {2, 0}}, "");
  CHECK_THAT(hover(0), Contains("f32[8]") && !kStale);
}

TEST_CASE("random edits give the text that the client has") {
  const std::vector<std::pair<std::string, int>> alphabet = {
      {"a", 1}, {"é", 1}, {"😀", 2}, {"\n", 0}, {"\r\n", 0}};
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  std::vector<std::size_t> characters;
  const auto position = [&](std::size_t index) {
    Position result;
    for (std::size_t i = 0; i < index; ++i) {
      const int units = alphabet[characters[i]].second;
      result = units == 0 ? Position{result.line + 1, 0}
                          : Position{result.line, result.character + units};
    }
    return result;
  };
  const auto spell = [&](const std::vector<std::size_t>& some) {
    std::string text;
    for (const std::size_t each : some) text += alphabet[each].first;
    return text;
  };

  std::string text;
  for (int round = 0; round < 2000; ++round) {
    const std::size_t begin = random() % (characters.size() + 1);
    const std::size_t end = std::min<std::size_t>(begin + (random() % 4), characters.size());
    std::vector<std::size_t> typed(random() % 4);
    for (std::size_t& each : typed) each = random() % alphabet.size();
    text = lsp::SourceText(text).edited({position(begin), position(end)}, spell(typed),
                                        PositionEncoding::kUtf16);
    characters.insert(characters.erase(characters.begin() + begin, characters.begin() + end),
                      typed.begin(), typed.end());
    REQUIRE(text == spell(characters));
  }
}

TEST_CASE_METHOD(Editor, "2,000 edits: one answer each, nothing old as current, no trace kept") {
  int size = 2;
  start("x = shard(2)\nprint(x)\n");
  std::mt19937 random(4);  // NOLINT(bugprone-random-generator-seed)
  std::vector<int> requests;
  std::vector<std::weak_ptr<const Trace>> traces;
  int stage = 0;
  int current_hovers = 0;

  for (int edits = 0; edits < 2000; ++edits) {
    size += 2;
    edit({{0, 10}, {0, 99}}, random() % 10 == 0 ? "" : fmt::format("{})", size));
    // The capture and the background lag behind by chance.
    for (auto steps = random() % 6; steps > 0; --steps) {
      hold_background = random() % 3 == 0;
      if (stage == 0 || random() % 4 == 0) stage = 0, workspace->start();
      if (stage == 0) workspace->record(), traces.push_back(workspace->update.capture.ranks[0]);
      if (stage == 1) workspace->find_breaks();
      if (stage == 2) workspace->finish();
      stage = (stage + 1) % 3;
      settle();
    }

    const std::string shown = hover(0);
    if (shown != "none" && !kStale.match(shown)) {
      REQUIRE_THAT(shown, Contains(fmt::format("f32[{}]", size)));
      ++current_hovers;
    }
    requests.push_back(random() % 8 == 0 ? begin("shardlens/graph", at(0, 5))
                                         : begin("textDocument/inlayHint", whole_document()));
    if (random() % 2 == 0) notify("$/cancelRequest", {{"id", requests.back()}});
    inbox.clear();
  }

  hold_background = false;
  replace("x = shard(2)\n");
  capture();
  CHECK(current_hovers > 300);
  CHECK(std::ranges::all_of(requests, [&](int id) { return responses.count(id) == 1; }));
  CHECK(std::ranges::all_of(traces, [](const auto& trace) { return trace.expired(); }));
  CHECK(diagnostics().empty());
  CHECK(state() == "current");
}

}  // namespace
}  // namespace shardlens::testing
