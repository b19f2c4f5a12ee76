#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

namespace shardlens {

using Json = nlohmann::json;

inline constexpr int kMaxJsonDepth = 128;

enum class RpcCode : std::int32_t {
  kParseError = -32700,
  kInvalidRequest = -32600,
  kMethodNotFound = -32601,
  kInvalidParams = -32602,
  kInternalError = -32603,
  kServerNotInitialized = -32002,
  kRequestCancelled = -32800,
  kRequestFailed = -32803,
};

/// Becomes the error response of the request whose handler throws it.
class RpcError : public std::runtime_error {
 public:
  RpcError(RpcCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] RpcCode code() const { return code_; }

 private:
  RpcCode code_;
};

enum class MessageKind : std::uint8_t { kRequest, kNotification, kResponse, kInvalid };

/// Throws RpcError for what is not JSON, or is nested deeper than `kMaxJsonDepth`.
Json parse_message(std::string_view body);
MessageKind kind_of_message(const Json& message);
/// The id to answer `message` with; null when it has no valid one.
Json id_of_message(const Json& message);

/// These give a message's body. Bytes that are not UTF-8 become U+FFFD.
std::string request_body(const Json& id, std::string_view method, Json params);
std::string notification_body(std::string_view method, Json params);
std::string result_body(const Json& id, Json result);
std::string error_body(const Json& id, const RpcError& error);

}  // namespace shardlens
