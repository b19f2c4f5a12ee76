#pragma once

#include "server/analysis/validation/backend.h"
#include "server/analysis/validation/report.h"
#include "server/analysis/validation/validate.h"

namespace shardlens::validation {

/// The comparison `exported`: on each rank, the exported graphs must give what eager PyTorch gives.
void compare_exported(Backend& backend, const Options& options, Report& report);

}  // namespace shardlens::validation
