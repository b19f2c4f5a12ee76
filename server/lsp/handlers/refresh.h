#pragma once

#include <functional>
#include <string>

#include "server/lsp/session.h"

namespace shardlens::lsp {

/// A publisher that sends the request `method`, to a client with `capability`, whenever results
/// have changed, or have become stale or current.
std::function<void(Session&)> refresher(std::string method, bool ClientCapabilities::* capability);

}  // namespace shardlens::lsp
