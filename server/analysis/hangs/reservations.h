#pragma once

#include <string>

#include "server/analysis/hangs/disagreements.h"
#include "server/analysis/sources.h"

namespace shardlens {

/// Why real ranks may agree where the simulated ones do not; empty when they will not.
std::string reservation(const Disagreement& found, const Sources& sources);

}  // namespace shardlens
