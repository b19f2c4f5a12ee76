#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/features/difference.h"

namespace shardlens::cli {

/// By a target's name and world size.
using Baseline = std::map<std::pair<std::string, int>, TargetBaseline>;

/// JSON with an entry on each line, sorted, so that changes read well in a diff.
std::string render_baseline(const Baseline& baseline);

/// Throws SetupError, which names `file`, when the text is damaged or of a newer version.
Baseline parse_baseline(std::string_view text, const std::filesystem::path& file);

}  // namespace shardlens::cli
