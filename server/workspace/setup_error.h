#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "server/trace/capture.h"

namespace shardlens {

/// The configuration, the command line or the machine keeps shardlens from its job. `what()` is the
/// cause; `failure()` adds the way out and, where there is one, the line at fault.
class SetupError : public std::runtime_error {
 public:
  SetupError(const std::string& message, std::string help, Location location = {})
      : std::runtime_error(message), failure_{message, std::move(help), std::move(location)} {}

  [[nodiscard]] const CaptureFailure& failure() const { return failure_; }

 private:
  CaptureFailure failure_;
};

}  // namespace shardlens
