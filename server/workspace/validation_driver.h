#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include <nlohmann/json_fwd.hpp>

#include "server/workspace/event_loop.h"
#include "server/workspace/launcher.h"

namespace shardlens {

/// Runs `validation::validate` on a thread of its own, and carries its questions to the worker's
/// job. For the loop's thread only. Destroying it abandons the validation.
class ValidationDriver {
 public:
  /// Create it when the job is ready. `send` takes a line for the worker, on the loop's thread.
  ValidationDriver(EventLoop& loop, RunId id, const RunSpec& spec,
                   std::function<void(std::string)> send);
  ~ValidationDriver();
  ValidationDriver(const ValidationDriver&) = delete;
  ValidationDriver& operator=(const ValidationDriver&) = delete;

  void take_answer(const nlohmann::json& message);
  /// Once the job has ended: its own trace, with the outcome if the validation came to one.
  [[nodiscard]] std::shared_ptr<const Trace> finish(const Trace& job);

 private:
  struct State;

  void stop();

  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace shardlens
