#include "protocol/json_rpc.h"

#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace shardlens {
namespace {

std::string serialize(Json message) {
  message["jsonrpc"] = "2.0";
  return message.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// The library's parser callback could tell, but makes long arrays take quadratic time.
bool is_too_deep(std::string_view body) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < body.size() && depth <= kMaxJsonDepth; ++i) {
    const char byte = body[i];
    if (byte == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (byte == '\\') ++i;
    } else if (byte == '[' || byte == '{') {
      ++depth;
    } else if (byte == ']' || byte == '}') {
      --depth;
    }
  }
  return depth > kMaxJsonDepth;
}

}  // namespace

Json parse_message(std::string_view body) {
  if (is_too_deep(body)) {
    throw RpcError(RpcCode::kParseError,
                   fmt::format("a message is nested deeper than {} levels", kMaxJsonDepth));
  }
  try {
    return Json::parse(body);
  } catch (const Json::exception& error) {
    // The library quotes the last token, however long.
    throw RpcError(RpcCode::kParseError,
                   fmt::format("a message is not JSON: {:.300}", error.what()));
  }
}

MessageKind kind_of_message(const Json& message) {
  if (!message.is_object()) return MessageKind::kInvalid;
  if (!message.contains("method")) {
    const bool answers = message.contains("result") || message.contains("error");
    return answers ? MessageKind::kResponse : MessageKind::kInvalid;
  }
  if (!message["method"].is_string()) return MessageKind::kInvalid;
  if (!message.contains("id")) return MessageKind::kNotification;
  return id_of_message(message).is_null() ? MessageKind::kInvalid : MessageKind::kRequest;
}

Json id_of_message(const Json& message) {
  const auto id = message.find("id");
  return id != message.end() && (id->is_string() || id->is_number()) ? *id : Json();
}

std::string request_body(const Json& id, std::string_view method, Json params) {
  Json message = {{"id", id}, {"method", method}};
  if (!params.is_null()) message["params"] = std::move(params);
  return serialize(std::move(message));
}

std::string notification_body(std::string_view method, Json params) {
  return serialize({{"method", method}, {"params", std::move(params)}});
}

std::string result_body(const Json& id, Json result) {
  return serialize({{"id", id}, {"result", std::move(result)}});
}

std::string error_body(const Json& id, const RpcError& error) {
  return serialize(
      {{"id", id},
       {"error", {{"code", static_cast<int>(error.code())}, {"message", error.what()}}}});
}

}  // namespace shardlens
