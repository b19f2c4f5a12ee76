#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/lsp/session.h"

namespace shardlens::lsp {

/// A finding where it now stands.
struct PlacedFinding {
  Finding finding;
  Place place;
  bool stale = false;
};

/// The findings of all targets and configurations, by file, without repeats.
std::map<std::string, std::vector<PlacedFinding>> placed_findings(const Session& session);

/// LSP's `Diagnostic`.
Json diagnostic_json(const Session& session, const PlacedFinding& placed);

}  // namespace shardlens::lsp
