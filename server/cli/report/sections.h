#pragma once

#include <nlohmann/json_fwd.hpp>

#include "server/cli/outcome.h"
#include "server/cli/output/places.h"

namespace shardlens {
class ExpressionIndex;
}

/// The data of a report's tabs. Each has a script of its name in web/ that draws it. The shapes are
/// private to the page.
namespace shardlens::cli {

/// Null without a file. Columns count UTF-16 units from 0, as JavaScript does.
nlohmann::json place_data(const Location& location, const Places& places);

nlohmann::json source_data(const TargetOutcome& target, const ExpressionIndex& index,
                           const Places& places);
nlohmann::json communication_data(const TargetOutcome& target, const Places& places);
nlohmann::json memory_data(const TargetOutcome& target, const Places& places);
/// Null without an estimate.
nlohmann::json timeline_data(const TargetOutcome& target, const Places& places);
nlohmann::json shards_data(const ExpressionIndex& index);
nlohmann::json graph_data(const TargetOutcome& target, const Places& places);

}  // namespace shardlens::cli
