#pragma once

#include <string>
#include <vector>

#include "server/trace/capture.h"

namespace shardlens {

/// Something that the worker could not do, because a name that it patches is gone or has changed.
struct LostFeature {
  std::string name;
  std::string message;     ///< Names the feature, the library's version and the missing names.
  std::string loss;        ///< What the user loses, as a clause.
  bool essential = false;  ///< Findings may be wrong or missing, so the capture is not complete.
};

inline constexpr const char* kHelpWithLostFeature =
    "use a newer shardlens, or the release of this library that it was tested with";

/// Each feature once, whichever ranks and jobs have lost it.
[[nodiscard]] std::vector<LostFeature> lost_features(const Capture& capture);

}  // namespace shardlens
