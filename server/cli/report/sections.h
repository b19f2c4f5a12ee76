#pragma once

#include <nlohmann/json_fwd.hpp>

#include "server/cli/outcome.h"
#include "server/cli/output/places.h"
#include "server/cli/report/parts.h"
#include "server/features/expression_index.h"

/// The data of a report's tabs. Each has a script of its name in web/ that draws it. The shapes are
/// private to the page.
namespace shardlens::cli {

/// Null without a file. Columns count UTF-16 units from 0, as JavaScript does.
nlohmann::json place_data(const Location& location, const Places& places);

/// The text of the files that ran, which all ranks share.
nlohmann::json files_data(const TargetOutcome& target, const Places& places);

/// One recorded rank.
struct ShownRank {
  const TargetOutcome& target;
  const ExpressionIndex& index;
  const Analysis& measures;
  const Places& places;
};

/// Hints and hovers, by file.
nlohmann::json source_data(const ShownRank& rank);
nlohmann::json communication_data(const ShownRank& rank);
nlohmann::json memory_data(const ShownRank& rank);
/// Null without an estimate.
nlohmann::json timeline_data(const ShownRank& rank);
nlohmann::json shards_data(const ShownRank& rank, Parts& parts);
nlohmann::json graph_data(const ShownRank& rank);
/// The few figures by which ranks are compared.
nlohmann::json figures_data(const Analysis& measures);

}  // namespace shardlens::cli
