#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/features/shard_layout.h"
#include "server/trace/trace.h"

namespace shardlens {

/// A parameter of FSDP1, which lays those of a unit end to end and cuts the whole into equal
/// shards.
struct FlatParameter {
  Id module = kNone;
  std::string name;         ///< From its module: "weight".
  TensorType type;          ///< Whole.
  Id group = kNone;         ///< The ranks that share it.
  int unit = 0;             ///< With `offset`, the same for tied parameters.
  std::int64_t offset = 0;  ///< In the unit's elements.
  std::int64_t shard = 0;   ///< How many of those each rank holds.

  /// Of its own elements, those that the group's member at `position` holds; they may be none.
  [[nodiscard]] Interval held_by(int position) const;
  [[nodiscard]] std::int64_t local_bytes(const Trace& trace) const;
};

std::vector<FlatParameter> flat_parameters(const Trace& trace);

}  // namespace shardlens
