#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "server/analysis/variance/state.h"
#include "server/trace/trace.h"

namespace shardlens {

/// How a tensor related to its counterparts on the other ranks of an axis.
struct Variation {
  variance::State::Kind kind = variance::State::Kind::kUnknown;
  std::int8_t dim = variance::kNoDim;  ///< Along which it is known to be sharded.

  bool operator==(const Variation&) const = default;
};

/// What was inferred for the tensors that rank 0's expressions held.
struct Variations {
  struct OnAxis {
    std::string name;
    std::vector<Variation> by_sighting;
  };

  std::weak_ptr<const Trace> trace;
  std::vector<OnAxis> axes;
};

}  // namespace shardlens
