#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/json_rpc.h"

namespace shardlens::lsp {

/// The duty to answer one request. The first answer counts; the client's cancellation is one. A
/// reply that is dropped unanswered sends an error.
class Reply {
 public:
  Reply(Reply&& other) noexcept = default;
  Reply& operator=(Reply&&) = delete;
  ~Reply();

  void send(Json result);
  void fail(const RpcError& error);
  void fail(const std::string& message) { fail(RpcError(RpcCode::kRequestFailed, message)); }

  [[nodiscard]] bool answered() const;
  /// Answers as cancelled, and calls what was given to `on_cancel`.
  void cancel();
  void on_cancel(std::function<void()> callback);

 private:
  friend class Connection;
  struct State;
  explicit Reply(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// As LSP numbers them.
enum class MessageType : std::uint8_t { kError = 1, kWarning = 2, kInfo = 3 };

/// The server's side of JSON-RPC. Use it on the main loop; it must outlive its replies.
class Connection {
 public:
  using Writer = std::function<void(const std::string& body)>;
  /// Gets the result, or null with `failed` for an error.
  using OnResponse = std::function<void(const Json& result, bool failed)>;

  explicit Connection(Writer writer) : writer_(std::move(writer)) {}

  void notify(std::string_view method, Json params);
  void request(std::string_view method, Json params, OnResponse on_response = {});
  void show(MessageType type, const std::string& message);
  void log(MessageType type, const std::string& message);
  /// `on_answer` gets the chosen one of `choices`, or nothing.
  void ask(const std::string& question, const std::vector<std::string>& choices,
           std::function<void(const std::string&)> on_answer);

  [[nodiscard]] Reply reply_to(const Json& id);
  void receive_response(const Json& message);
  void cancel(const Json& id);
  /// Cancels all unanswered requests, and forgets those that the client has not answered.
  void cancel_all();

 private:
  friend class Reply;

  Writer writer_;
  std::multimap<std::string, std::weak_ptr<Reply::State>> unanswered_;
  std::int64_t next_id_ = 1;
  std::map<std::int64_t, OnResponse> awaited_;
};

}  // namespace shardlens::lsp
