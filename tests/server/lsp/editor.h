#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "server/lsp/server.h"
#include "tests/server/lsp/scripted_captures.h"

namespace shardlens::testing {

/// A client, and a server in a temporary project whose target is `train.py`. There are no threads:
/// each call runs the server's loops until they are quiet, unless `hold_background` is set.
class Editor {
 public:
  Editor();
  ~Editor();
  Editor(const Editor&) = delete;
  Editor& operator=(const Editor&) = delete;

  /// With `parameters`, which a test may change first. Returns the result.
  Json initialize();
  /// Initializes, opens `train.py` with `text`, and captures it.
  void start(const std::string& text);
  /// A whole capture of the buffer.
  void capture();
  /// A new server, in the same folder.
  void restart();
  void settle();

  void send(const Json& message);
  void notify(const std::string& method, const Json& params);
  /// Returns the id.
  int begin(const std::string& method, const Json& params);
  int begin_command(const std::string& name, const Json& argument = Json::object());
  /// The result, or the error; "unanswered" if there is neither yet.
  [[nodiscard]] Json answer(int id) const;
  Json request(const std::string& method, const Json& params = nullptr) {
    return answer(begin(method, params));
  }
  Json command(const std::string& name, const Json& argument = Json::object()) {
    return answer(begin_command(name, argument));
  }
  /// Answers the server's latest request of `method`.
  void respond(const std::string& method, const Json& result);

  void write(const std::string& name, const std::string& text) const;
  void open(const std::string& text, const std::string& name = "train.py");
  void replace(const std::string& text);
  void edit(const PositionRange& range, const std::string& text);

  [[nodiscard]] std::string uri(const std::string& name = "train.py") const;
  [[nodiscard]] Json document() const { return {{"textDocument", {{"uri", uri()}}}}; }
  [[nodiscard]] Json at(int line, int character) const;
  [[nodiscard]] Json whole_document() const;
  /// "none" when there is no hover.
  std::string hover(int line, int character = 0);
  std::string state() { return request("shardlens/status")["state"]; }
  /// The parameters of what the server has sent with `method`.
  [[nodiscard]] std::vector<Json> received(const std::string& method) const;
  /// The latest ones of a file, each as "LINE RULE", with " stale" if it is marked so.
  [[nodiscard]] std::vector<std::string> diagnostics(const std::string& name = "train.py") const;

  std::filesystem::path folder;
  Json parameters;
  bool hold_background = false;
  int version = 0;
  std::vector<Json> inbox;              ///< The server's requests and notifications.
  std::multimap<Json, Json> responses;  ///< By id.
  std::unique_ptr<lsp::Loops> loops;
  std::unique_ptr<lsp::Server> server;
  ScriptedCaptures* workspace = nullptr;

 private:
  std::filesystem::path home_;
  int next_id_ = 0;
};

}  // namespace shardlens::testing
