#pragma once

#include "server/cli/outcome.h"
#include "server/workspace/capture_request.h"

namespace shardlens::cli {

/// The stage that `check --validate` adds.
ValidateStage default_validation();

/// Tells in an analysed target how `stage` went. One that reached no verdict is a failure of the
/// target, unless an error among its findings says why. If it is `strict`, so is a partial one.
void add_validation(TargetOutcome& target, const ValidateStage& stage, bool strict);

Option strict_option(bool& value);

}  // namespace shardlens::cli
