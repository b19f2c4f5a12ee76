#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "server/analysis/estimate/timeline.h"
#include "server/analysis/memory.h"

/// Puts a rank's time and memory on the user's code.
namespace shardlens::estimate {

/// What a part of the code costs one rank. Its time is that of its kernels and of the exposed part
/// of its collectives, in one step.
struct Share {
  double forward = 0;
  double backward = 0;  ///< With recomputation.
  double optimizer = 0;
  std::int64_t held = 0;  ///< The bytes of its tensors at the peak.

  [[nodiscard]] double seconds() const { return forward + backward + optimizer; }
  Share& operator+=(const Share& other);
};

/// Of all instances of a module class, with their children.
struct ModuleShare {
  Share share;
  bool is_top_level = false;  ///< An instance has children, and only wrappers around it.
};

struct Shares {
  /// With what the functions cost that each calls.
  std::map<Location, Share> expressions;
  /// By the line of its `def forward`, where that is the user's code.
  std::map<Location, ModuleShare> modules;
};

Shares attribute(const Trace& trace, const Timeline& timeline, std::span<const LiveTensor> held);

struct LineCost {
  Location location;  ///< Only the file and the first line are set.
  double seconds = 0;
};

/// By the innermost line of the user's code, costliest first.
std::vector<LineCost> costliest_lines(const Trace& trace, const Timeline& timeline);

struct ModuleMemory {
  std::string path;  ///< With `*` for the index of a layer; empty for what is in no submodule.
  std::int64_t bytes = 0;
};

/// Largest first. What lies deeper than the children of a layer counts for those.
std::vector<ModuleMemory> memory_by_module(const Trace& trace, std::span<const LiveTensor> held);

/// Tensors of one type and part, which one expression has made.
struct TensorGroup {
  Location location;
  std::string type;  ///< "bf16[8, 1024]".
  std::string part;  ///< "activations".
  int count = 0;
  std::int64_t bytes = 0;  ///< Of all of them.
};

/// Largest first.
std::vector<TensorGroup> largest_tensors(const Trace& trace, std::span<const LiveTensor> held);

}  // namespace shardlens::estimate
