#pragma once

#include "server/cli/outcome.h"
#include "server/workspace/capture_request.h"

namespace shardlens::cli {

/// The stage that `check --validate` adds.
ValidateStage default_validation();

/// Tells in an analysed target how `stage` went.
void add_validation(TargetOutcome& target, const ValidateStage& stage);

}  // namespace shardlens::cli
