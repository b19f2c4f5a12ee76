#include "server/lsp/connection.h"

#include <utility>

#include <nlohmann/json.hpp>

namespace shardlens::lsp {

struct Reply::State {
  Connection* connection = nullptr;  ///< Null once answered.
  Json id;
  decltype(Connection::unanswered_)::iterator entry;
  std::function<void()> on_cancel;

  void answer(const std::string& body) {
    connection->unanswered_.erase(entry);
    std::exchange(connection, nullptr)->writer_(body);
    on_cancel = nullptr;
  }
};

Reply::~Reply() {
  if (!answered()) fail(RpcError(RpcCode::kInternalError, "the request was dropped"));
}

void Reply::send(Json result) {
  if (!answered()) state_->answer(result_body(state_->id, std::move(result)));
}

void Reply::fail(const RpcError& error) {
  if (!answered()) state_->answer(error_body(state_->id, error));
}

bool Reply::answered() const { return !state_ || state_->connection == nullptr; }

void Reply::cancel() {
  if (answered()) return;
  const std::function<void()> callback = std::move(state_->on_cancel);
  fail(RpcError(RpcCode::kRequestCancelled, "cancelled"));
  if (callback) callback();
}

void Reply::on_cancel(std::function<void()> callback) {
  if (!answered()) state_->on_cancel = std::move(callback);
}

void Connection::notify(std::string_view method, Json params) {
  writer_(notification_body(method, std::move(params)));
}

void Connection::request(std::string_view method, Json params, OnResponse on_response) {
  const std::int64_t id = next_id_++;
  if (on_response) awaited_[id] = std::move(on_response);
  writer_(request_body(id, method, std::move(params)));
}

void Connection::show(MessageType type, const std::string& message) {
  notify("window/showMessage", {{"type", type}, {"message", message}});
}

void Connection::log(MessageType type, const std::string& message) {
  notify("window/logMessage", {{"type", type}, {"message", message}});
}

void Connection::ask(const std::string& question, const std::vector<std::string>& choices,
                     std::function<void(const std::string&)> on_answer) {
  Json actions = Json::array();
  for (const std::string& choice : choices) actions.push_back({{"title", choice}});
  request("window/showMessageRequest",
          {{"type", MessageType::kInfo}, {"message", question}, {"actions", actions}},
          [choices, on_answer = std::move(on_answer)](const Json& result, bool /*failed*/) {
            for (const std::string& choice : choices) {
              if (result.contains("title") && result["title"] == choice) return on_answer(choice);
            }
            on_answer({});
          });
}

Reply Connection::reply_to(const Json& id) {
  auto state = std::make_shared<Reply::State>();
  state->connection = this;
  state->id = id;
  state->entry = unanswered_.emplace(id.dump(), state);
  return Reply(std::move(state));
}

void Connection::receive_response(const Json& message) {
  const Json id = id_of_message(message);
  if (!id.is_number_integer()) return;
  if (auto awaited = awaited_.extract(id.get<std::int64_t>())) {
    awaited.mapped()(message.value("result", Json()), !message.value("error", Json()).is_null());
  }
}

void Connection::cancel(const Json& id) {
  const auto found = unanswered_.find(id.dump());
  if (found != unanswered_.end()) Reply(found->second.lock()).cancel();
}

void Connection::cancel_all() {
  while (!unanswered_.empty()) Reply(unanswered_.begin()->second.lock()).cancel();
  awaited_.clear();
}

}  // namespace shardlens::lsp
