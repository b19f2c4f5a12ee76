#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/cli/outcome.h"
#include "server/cli/output/places.h"
#include "server/features/rank_map.h"

/// Wording that several formats share. All of it is plain text, not yet escaped.
namespace shardlens::cli {

std::vector<int> recorded_ranks(const Capture& capture);

/// "8 ranks (dp=2, tp=4), torch 2.14.1, recorded ranks 0-7".
std::string describe_run(const TargetOutcome& target);
/// "34 collectives of 12 MiB in 1 step, peak memory 40 MiB on rank 0".
std::string describe_cost(const TargetOutcome& target);
/// Its estimate, how it was validated, and its other remarks. Without `places`, in brief.
std::vector<std::string> describe_rest(const TargetOutcome& target, const Places* places = nullptr);
/// "1 error, 2 notes" or "No findings", and that the check is incomplete if it is.
std::string describe_verdict(const Outcome& outcome);
/// All of a finding but its headline, a line for each part: for formats with room for one text.
std::vector<std::string> describe_details(const Finding& finding, const Outcome& outcome,
                                          const Places& places);

/// The collectives of the training steps, by line.
struct CollectiveTable {
  std::vector<std::vector<std::string>> rows;  ///< The heading first; empty without collectives.
  std::string_view alignment;                  ///< `<` or `>` for each column.
  std::string left_out;  ///< Says how many small rows did not fit; empty when all did.
};

CollectiveTable tabulate_collectives(const TargetOutcome& target, const Places& places);

}  // namespace shardlens::cli
