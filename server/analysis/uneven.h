#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "server/trace/trace.h"

namespace shardlens {

/// A sharded dimension whose size is no multiple of the number of its shards.
struct UnevenSplit {
  int dim = 0;
  std::int64_t size = 0;
  std::string axis;  ///< "tp", or "dp×tp" when several axes shard the dimension.
  std::int64_t ranks = 1;
  std::map<std::int64_t, std::int64_t> shards;  ///< How many there are of each size.
};

/// The first such dimension of a type.
std::optional<UnevenSplit> uneven_split(const Trace& trace, const TensorType& type);

}  // namespace shardlens
