#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "server/trace/capture.h"
#include "server/workspace/capture_request.h"
#include "server/workspace/setup_error.h"

namespace shardlens {

/// Captures all of `requests`, in parallel up to the cores, and returns their finished captures in
/// the same order. What goes wrong with one (no torch, a missing script, a crash) stands in its
/// `failures`; a time-out is a `limit` fact of a trace that ends with `kStopped`. `on_progress` is
/// called on this thread. No process outlives the call, or this program if it is killed.
[[nodiscard]] std::vector<Capture> capture_targets(
    std::span<const CaptureRequest> requests, const RunOptions& options = {},
    const std::function<void(const Progress&)>& on_progress = {});

/// What a worker says of itself once it has imported torch.
struct WorkerInfo {
  std::string python;       ///< "3.12.4"
  std::string torch;        ///< "2.14.1+cu130"
  int landlock = 0;         ///< The kernel's Landlock version; 0 when native code is not confined.
  bool namespaces = false;  ///< Native code and programs get an overlay.
  bool seccomp = false;     ///< The kernel reports their calls on files.
};

/// Starts a worker in `python` and ends it again. Throws SetupError when it is unusable.
[[nodiscard]] WorkerInfo probe_worker(const std::filesystem::path& python);

}  // namespace shardlens
