#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/trace/trace.h"

namespace shardlens {

/// A reason why shardlens could not do part of its job. Never the user's error.
struct CaptureFailure {
  std::string message;  ///< The cause.
  std::string help;     ///< The way out.
  Location location;
};

/// What is known so far about one target, for one state of its sources. Stages fill it in; a copy
/// is cheap, since traces are shared.
struct Capture {
  std::string target;
  std::string script;  ///< The entry file's path; empty until known for a `module` target.
  int world_size = 1;
  /// The recorded ranks. While a rank is still running, its trace ends with `kNotYet`.
  std::map<int, std::shared_ptr<const Trace>> ranks;
  std::shared_ptr<const Trace> dynamo;      ///< Graph breaks; null until that stage has run.
  std::shared_ptr<const Trace> exported;    ///< The exported joint graph; likewise.
  std::shared_ptr<const Trace> validation;  ///< The backend's facts; only on request.
  std::vector<CaptureFailure> failures;
  std::string output;     ///< What rank 0 printed, cut to a limit.
  bool finished = false;  ///< No further stage will run.
};

}  // namespace shardlens
