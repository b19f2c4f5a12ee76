#include "server/lsp/server.h"

#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/lsp/initialize.h"

namespace shardlens::lsp {
namespace {

constexpr std::chrono::milliseconds kDiskInterval{1000};

Routes all_routes() {
  Routes routes;
  // The status comes last, so that a client which sees "current" has all else already.
  for (const auto add :
       {add_synchronization, add_hover, add_diagnostics, add_inlay_hints, add_code_actions,
        add_code_lenses, add_overview, add_graph, add_evidence, add_estimate, add_comparison,
        add_output, add_target_commands, add_validation, add_status}) {
    add(routes);
  }
  return routes;
}

}  // namespace

Server::Server(Loops& loops, Connection::Writer writer,
               const CaptureService::Factory& make_captures)
    : writer_(std::move(writer)),
      session_(loops, writer_, make_captures, [this] { publish(); }),
      routes_(all_routes()) {}

Server::~Server() { session_.connection.cancel_all(); }

void Server::receive(const WireFrame& frame) {
  if (exited_) return;
  Json message;
  const std::optional<RpcError> unreadable = attempt([&] {
    if (!frame.error.empty()) throw RpcError(RpcCode::kParseError, frame.error);
    message = parse_message(frame.body);
  });
  if (unreadable) return writer_(error_body(nullptr, *unreadable));

  const MessageKind kind = kind_of_message(message);
  if (kind == MessageKind::kInvalid) {
    const RpcError error(RpcCode::kInvalidRequest,
                         "not a JSON-RPC request, notification or response");
    return writer_(error_body(id_of_message(message), error));
  }
  if (kind == MessageKind::kResponse) {
    const auto error = attempt([&] { session_.connection.receive_response(message); });
    if (error) session_.connection.show(MessageType::kError, error->what());
    return;
  }

  const std::string method = message["method"];
  Json& params = message["params"];
  if (params.is_null()) params = Json::object();
  if (kind == MessageKind::kRequest) {
    // What waits is answered first, and before the shutdown itself is among it.
    if (method == "shutdown") session_.connection.cancel_all();
    Reply reply = session_.connection.reply_to(message["id"]);
    if (const auto error = attempt([&] { handle_request(method, params, reply); }))
      reply.fail(*error);
  } else if (const auto error = attempt([&] { handle_notification(method, params); })) {
    session_.connection.log(MessageType::kError, fmt::format("{:.100}: {}", method, error->what()));
  }
}

void Server::handle_request(const std::string& method, const Json& params, Reply& reply) {
  if (state_ == State::kShutDown)
    throw RpcError(RpcCode::kInvalidRequest, "the server is shut down");
  if (method == "initialize") {
    if (state_ != State::kNew) throw RpcError(RpcCode::kInvalidRequest, "already initialized");
    reply.send(initialize(session_, routes_, params));
    state_ = State::kRunning;
    return;
  }
  if (state_ == State::kNew) {
    throw RpcError(RpcCode::kServerNotInitialized, "the first request must be `initialize`");
  }
  if (method == "shutdown") {
    session_.targets.stop_all();
    state_ = State::kShutDown;
    return reply.send(nullptr);
  }
  if (method == "workspace/executeCommand") return execute_command(params, reply);
  if (const auto slow = routes_.slow_requests.find(method); slow != routes_.slow_requests.end()) {
    return slow->second(session_, params, reply);
  }

  auto [handler, end] = routes_.requests.equal_range(method);
  if (handler == end) {
    throw RpcError(RpcCode::kMethodNotFound, fmt::format("unknown method `{:.100}`", method));
  }
  Json result;
  for (; handler != end && result.is_null(); ++handler) result = handler->second(session_, params);
  reply.send(std::move(result));
}

void Server::execute_command(const Json& params, Reply& reply) {
  const std::string name = params.at("command");
  const auto command = routes_.commands.find(name);
  if (command == routes_.commands.end()) {
    throw RpcError(RpcCode::kInvalidParams, fmt::format("unknown command `{:.100}`", name));
  }
  const Json arguments = params.value("arguments", Json());
  Json argument = arguments.empty() ? Json() : arguments.at(0);
  // Lua writes an empty table as an array.
  if (argument.empty()) argument = Json::object();
  argument["workDoneToken"] = params.value("workDoneToken", Json());
  if (argument.value("textDocument", Json()).is_object()) {
    session_.targets.follow(session_.path_in(argument));
  }
  command->second(session_, argument, reply);
}

void Server::handle_notification(const std::string& method, const Json& params) {
  if (method == "exit") {
    exited_ = true;
    return session_.loops.main.stop();
  }
  if (state_ != State::kRunning) return;
  if (method == "$/cancelRequest") return session_.connection.cancel(params.at("id"));
  if (method == "initialized") {
    register_watchers(session_);
    keep_looking_at_disk();
    return session_.reload();
  }
  for (auto [handler, end] = routes_.notifications.equal_range(method); handler != end; ++handler) {
    handler->second(session_, params);
  }
}

void Server::report_fault(const std::exception& error) {
  session_.connection.show(MessageType::kError,
                           fmt::format("shardlens: internal error: {}", error.what()));
  session_.changed();
}

void Server::look_at_disk() {
  if (state_ == State::kRunning) session_.look_at_disk();
}

void Server::publish() {
  if (state_ != State::kRunning) return;
  for (const auto& publisher : routes_.publishers) {
    if (const auto error = attempt([&] { publisher(session_); })) {
      session_.connection.log(MessageType::kError, error->what());
    }
  }
}

void Server::keep_looking_at_disk() {
  session_.loops.main.post_after(kDiskInterval, [this] { keep_looking_at_disk(); });
  look_at_disk();
}

}  // namespace shardlens::lsp
