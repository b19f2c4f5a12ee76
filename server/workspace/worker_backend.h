#pragma once

#include <functional>
#include <memory>

#include <nlohmann/json_fwd.hpp>

#include "server/analysis/validation/backend.h"

namespace shardlens {

/// Puts validation's calls as the questions of docs/protocol.md, "Validation". `ask` takes the body
/// of an `ask` message, and returns the `answer` message.
std::unique_ptr<validation::Backend> worker_backend(
    std::function<nlohmann::json(nlohmann::json)> ask);

}  // namespace shardlens
