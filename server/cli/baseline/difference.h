#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/analysis/cost.h"
#include "server/cli/baseline/baseline.h"

namespace shardlens::cli {

/// Calls that the baseline does not account for.
struct Increase {
  CollectiveKey key;
  std::int64_t count = 0;
  std::optional<std::int64_t> bytes_before;  ///< Set when the baseline has them, but smaller.
};

struct AxisChange {
  Traffic before;
  Traffic now;

  /// More bytes are moved, or as many in more calls. A collective traded for a cheaper one is not.
  [[nodiscard]] bool is_worse() const {
    return now.moved > before.moved || (now.moved == before.moved && now.count > before.count);
  }
};

struct Difference {
  std::map<std::string, AxisChange> axes;
  std::vector<Increase> increases;
};

/// Pairs the calls of two runs, also where code was renamed or moved, and tells what is left over.
Difference subtract(const TargetBaseline& now, const TargetBaseline& before);

}  // namespace shardlens::cli
