#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "protocol/framing.h"
#include "server/lsp/routes.h"
#include "server/lsp/session.h"

namespace shardlens::lsp {

/// The life cycle of LSP, and the way from a message to its handler. It knows no streams and no
/// threads: call it on the main loop, which it stops when the client says `exit`.
class Server {
 public:
  Server(Loops& loops, Connection::Writer writer, const CaptureService::Factory& make_captures);
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  void receive(const WireFrame& frame);
  /// Tells the client of an exception that came out of a loop.
  void report_fault(const std::exception& error);
  /// Does at once what is otherwise done every second.
  void look_at_disk();

  [[nodiscard]] bool has_exited() const { return exited_; }
  [[nodiscard]] int exit_status() const { return state_ == State::kShutDown ? 0 : 1; }

 private:
  enum class State : std::uint8_t { kNew, kRunning, kShutDown };

  void handle_request(const std::string& method, const Json& params, Reply& reply);
  void handle_notification(const std::string& method, const Json& params);
  void execute_command(const Json& params, Reply& reply);
  void publish();
  void keep_looking_at_disk();

  Connection::Writer writer_;
  Session session_;
  Routes routes_;
  State state_ = State::kNew;
  bool exited_ = false;
};

}  // namespace shardlens::lsp
