#include "tests/server/lsp/editor.h"

#include <cstdlib>
#include <fstream>
#include <ranges>
#include <stdexcept>

#include "protocol/uri.h"

namespace shardlens::testing {

namespace fs = std::filesystem;

Editor::Editor() {
  std::string home = fs::temp_directory_path() / "shardlens-lsp-XXXXXX";
  if (mkdtemp(home.data()) == nullptr) throw std::runtime_error("no temporary folder");
  home_ = fs::canonical(home);
  setenv("XDG_CACHE_HOME", (home_ / "cache").c_str(), 1);
  setenv("XDG_STATE_HOME", (home_ / "state").c_str(), 1);
  folder = home_ / "my project";
  write("train.py", "");
  write("shardlens.toml", "[[target]]\nname = 'tiny'\nscript = 'train.py'\nworld-size = 2\n");
  parameters = Json::parse(R"({
    "initializationOptions": {"trusted": true, "python": "/bin/sh"},
    "capabilities": {
      "experimental": {"shardlens": true},
      "window": {"workDoneProgress": true, "showDocument": {"support": true}},
      "workspace": {"textDocumentContent": {}, "inlayHint": {"refreshSupport": true}},
      "textDocument": {
        "codeAction": {"codeActionLiteralSupport": {}},
        "publishDiagnostics": {"relatedInformation": true, "codeDescriptionSupport": true}}}})");
  parameters["rootUri"] = uri_of_path(folder.string());
  restart();
}

Editor::~Editor() {
  server.reset();
  std::error_code ignored;
  fs::remove_all(home_, ignored);
}

void Editor::restart() {
  server.reset();
  inbox.clear();
  loops = std::make_unique<lsp::Loops>();
  server = std::make_unique<lsp::Server>(
      *loops,
      [this](const std::string& body) {
        Json message = Json::parse(body);
        if (message.contains("method")) return inbox.push_back(std::move(message));
        responses.emplace(message["id"], message[message.contains("error") ? "error" : "result"]);
      },
      [this](Scheduler::Callbacks callbacks) {
        auto captures = std::make_unique<ScriptedCaptures>(std::move(callbacks));
        workspace = captures.get();
        return captures;
      });
}

Json Editor::initialize() {
  Json result = request("initialize", parameters);
  notify("initialized", Json::object());
  return result;
}

void Editor::start(const std::string& text) {
  initialize();
  open(text);
  capture();
}

void Editor::capture() {
  workspace->start();
  workspace->record();
  workspace->find_breaks();
  workspace->finish();
  settle();
}

void Editor::settle() {
  while (loops->main.run_due() + (hold_background ? 0 : loops->background.run_due()) > 0) {
  }
}

void Editor::send(const Json& message) {
  server->receive({.body = message.dump()});
  settle();
}

void Editor::notify(const std::string& method, const Json& params) {
  send({{"jsonrpc", "2.0"}, {"method", method}, {"params", params}});
}

int Editor::begin(const std::string& method, const Json& params) {
  send({{"jsonrpc", "2.0"}, {"id", ++next_id_}, {"method", method}, {"params", params}});
  return next_id_;
}

int Editor::begin_command(const std::string& name, const Json& argument) {
  return begin("workspace/executeCommand",
               {{"command", "shardlens." + name}, {"arguments", Json::array({argument})}});
}

Json Editor::answer(int id) const {
  const auto found = responses.find(id);
  return found == responses.end() ? "unanswered" : found->second;
}

void Editor::respond(const std::string& method, const Json& result) {
  for (const Json& message : std::views::reverse(inbox)) {
    if (message["method"] == method) return send({{"id", message["id"]}, {"result", result}});
  }
  throw std::runtime_error("the server did not send " + method);
}

void Editor::write(const std::string& name, const std::string& text) const {
  fs::create_directories((folder / name).parent_path());
  std::ofstream(folder / name, std::ios::binary) << text;
}

void Editor::open(const std::string& text, const std::string& name) {
  const Json item = {
      {"uri", uri(name)}, {"languageId", "python"}, {"version", ++version}, {"text", text}};
  notify("textDocument/didOpen", {{"textDocument", item}});
}

void Editor::replace(const std::string& text) {
  notify("textDocument/didChange", {{"textDocument", {{"uri", uri()}, {"version", ++version}}},
                                    {"contentChanges", Json::array({{{"text", text}}})}});
}

void Editor::edit(const PositionRange& range, const std::string& text) {
  notify("textDocument/didChange",
         {{"textDocument", {{"uri", uri()}, {"version", ++version}}},
          {"contentChanges", Json::array({{{"range", range}, {"text", text}}})}});
}

std::string Editor::uri(const std::string& name) const {
  return uri_of_path((folder / name).lexically_normal().string());
}

Json Editor::at(int line, int character) const {
  Json params = document();
  params["position"] = Position{line, character};
  return params;
}

Json Editor::whole_document() const {
  Json params = document();
  params["range"] = PositionRange{{0, 0}, {9999, 0}};
  return params;
}

std::string Editor::hover(int line, int character) {
  const Json result = request("textDocument/hover", at(line, character));
  return result.is_null() ? "none" : result.at("contents").at("value").get<std::string>();
}

std::vector<Json> Editor::received(const std::string& method) const {
  std::vector<Json> all;
  for (const Json& message : inbox) {
    if (message["method"] == method) all.push_back(message.value("params", Json()));
  }
  return all;
}

std::vector<std::string> Editor::diagnostics(const std::string& name) const {
  std::vector<std::string> shown;
  for (const Json& params : received("textDocument/publishDiagnostics")) {
    if (params["uri"] != uri(name)) continue;
    shown.clear();
    for (const Json& each : params["diagnostics"]) {
      const bool stale = each["message"].get<std::string>().find("(stale)") != std::string::npos;
      shown.push_back(fmt::format("{} {}{}", each["range"]["start"]["line"].get<int>(),
                                  each["code"].get<std::string>(), stale ? " stale" : ""));
    }
  }
  std::ranges::sort(shown);
  return shown;
}

}  // namespace shardlens::testing
