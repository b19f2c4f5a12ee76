#pragma once

#include <memory>
#include <optional>

#include "server/features/hover.h"
#include "server/lsp/session.h"

namespace shardlens::lsp {

struct FoundHover {
  Hover hover;
  Place place;
  Caveat caveat = Caveat::kNone;
};

/// What the newest trace that reached the place in `TextDocumentPositionParams` knows of it.
std::optional<FoundHover> find_hover(const Session& session, const Json& params);

}  // namespace shardlens::lsp
