#pragma once

#include <string>

#include "server/cli/outcome.h"
#include "server/cli/output/places.h"

namespace shardlens::cli {

/// One HTML file that loads nothing. The user's text reaches it only as JSON, which the scripts
/// in web/ put on the page as text.
std::string render_report(const Outcome& outcome, const Places& places);

}  // namespace shardlens::cli
