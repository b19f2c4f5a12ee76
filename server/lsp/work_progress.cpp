#include "server/lsp/work_progress.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

namespace shardlens::lsp {

struct WorkProgress::State {
  Connection& connection;
  Json token;
  Options options;
  std::string message;
  int percentage = 0;
  bool begun = false;
  bool ended = false;

  void send(Json value) const {
    connection.notify("$/progress", {{"token", token}, {"value", std::move(value)}});
  }

  void begin() {
    begun = true;
    send({{"kind", "begin"},
          {"title", options.title},
          {"cancellable", options.cancellable},
          {"message", message},
          {"percentage", percentage}});
    // A client holds on to a token that it has accepted until it sees the end.
    if (ended) send({{"kind", "end"}});
  }
};

WorkProgress::WorkProgress(Connection& connection, const Json& token, Options options)
    : state_(std::make_shared<State>(State{connection, token, std::move(options)})) {
  if (!state_->options.create) {
    state_->begin();
    return;
  }
  connection.request("window/workDoneProgress/create", {{"token", token}},
                     [state = state_](const Json& /*result*/, bool failed) {
                       if (!failed) state->begin();
                     });
}

WorkProgress::~WorkProgress() {
  state_->ended = true;
  if (state_->begun) state_->send({{"kind", "end"}});
}

void WorkProgress::report(const std::string& message, int percentage) {
  percentage = std::clamp(percentage, state_->percentage, 100);
  if (message == state_->message && percentage == state_->percentage) return;
  state_->message = message;
  state_->percentage = percentage;
  if (state_->begun) {
    state_->send({{"kind", "report"}, {"message", message}, {"percentage", percentage}});
  }
}

bool WorkProgress::has_token(const Json& token) const { return token == state_->token; }

}  // namespace shardlens::lsp
