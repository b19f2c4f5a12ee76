#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/analysis/validation/dataflow.h"

namespace shardlens::validation {

/// One rank's side of a `Check`.
struct RankCheck {
  struct Operand {
    Piece piece;
    Sharding sharding;
    int source = -1;
    bool declared = true;
  };
  enum class Kind : std::uint8_t {
    kResult,
    kRead,  ///< Python reads the local value, which must be the whole one.
    /// DTensor made a copy for a view, so a write to it must show in the viewed tensor too.
    kWriteThroughView,
  };

  Id node = kNone;
  Kind kind = Kind::kResult;
  Id call = kNone;
  std::vector<Operand> operands;  ///< The inputs, then the outputs. Never empty.
  std::size_t input_count = 0;
  std::string obstacle;  ///< Why only replicas can be compared.
};

/// What must hold for each op on DTensors and each boundary of a rank, in their order.
std::vector<RankCheck> rank_checks(const Dataflow& rank);

}  // namespace shardlens::validation
