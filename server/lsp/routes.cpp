#include "server/lsp/routes.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "server/lsp/projects.h"

namespace shardlens::lsp {

std::optional<RpcError> attempt(const std::function<void()>& handler) {
  try {
    handler();
    return std::nullopt;
  } catch (const RpcError& error) {
    return error;
  } catch (const SetupError& error) {
    return RpcError(RpcCode::kRequestFailed, message_of(error.failure()));
  } catch (const Json::exception& error) {
    return RpcError(RpcCode::kInvalidParams, fmt::format("invalid parameters: {}", error.what()));
  } catch (const std::exception& error) {
    return RpcError(RpcCode::kInternalError, error.what());
  }
}

std::optional<int> integer_in(const Json& params, const std::string& key, int least, int most) {
  const Json value = params.value(key, Json());
  if (value.is_null()) return std::nullopt;
  if (!value.is_number_integer() || value.get<double>() < least || value.get<double>() > most) {
    throw RpcError(RpcCode::kInvalidParams,
                   fmt::format("`{}` must be a whole number from {} to {}", key, least, most));
  }
  return value.get<int>();
}

std::string choice_in(const Json& params, const std::string& key,
                      std::initializer_list<std::string_view> choices) {
  const Json value = params.value(key, Json());
  if (value.is_null()) return {};
  if (!value.is_string() || std::ranges::find(choices, value.get<std::string>()) == choices.end()) {
    throw RpcError(RpcCode::kInvalidParams,
                   fmt::format("`{}` must be one of: {}", key, fmt::join(choices, ", ")));
  }
  return value;
}

}  // namespace shardlens::lsp
