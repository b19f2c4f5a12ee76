#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "server/trace/reader.h"
#include "server/workspace/launcher.h"

namespace shardlens {

/// The `run` message of docs/protocol.md, as one line. `cache` is shardlens's cache folder.
[[nodiscard]] std::string run_message(RunId id, const RunSpec& spec,
                                      const std::filesystem::path& cache);
[[nodiscard]] std::string cancel_message(RunId id);

/// Turns the messages that answer one `run` into its result.
class RunReceiver {
 public:
  /// Create it when the message is sent. `spec` must outlive it.
  explicit RunReceiver(const RunSpec& spec) : spec_(spec) {}

  /// Returns whether the trace has passed a mark. Throws BadRecord, or one of nlohmann's errors.
  bool take_records(const nlohmann::json& records);
  void take_output(const nlohmann::json& message);
  void take_inputs(const nlohmann::json& message);
  [[nodiscard]] std::shared_ptr<const Trace> trace();

  /// For the `exit` message.
  [[nodiscard]] RunResult finish(const nlohmann::json& message);
  /// For a run whose `exit` will not come, or does not matter.
  [[nodiscard]] RunResult fail(CaptureFailure failure);

 private:
  const RunSpec& spec_;
  std::chrono::system_clock::time_point started_ = std::chrono::system_clock::now();
  TraceReader reader_;
  RunResult result_;
};

/// The last line of `text` that is not blank, cut to a length that fits a message.
[[nodiscard]] std::string last_line(std::string_view text);

}  // namespace shardlens
