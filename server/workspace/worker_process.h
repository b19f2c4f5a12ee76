#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <sys/types.h>

#include "server/workspace/event_loop.h"
#include "server/workspace/worker_environment.h"

namespace shardlens {

/// A process in a session of its own, which reads lines on stdin and answers with lines on stdout.
/// It is expected to end, with all that it started, when its stdin closes.
class WorkerProcess {
 public:
  static constexpr std::size_t kMaxLineBytes = std::size_t{256} << 20;

  struct Events {
    std::function<void(std::string_view line)> on_line;
    /// The last event. `how` completes "it ...": "was killed by signal 9 (Killed)".
    std::function<void(const std::string& how)> on_end;
  };

  /// Throws SetupError. The process must not be destroyed from within its events.
  WorkerProcess(EventLoop& loop, const std::vector<std::string>& command,
                const Environment& environment, Events events);
  ~WorkerProcess();
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  void send(std::string line) { messages_->write(std::move(line) + '\n'); }
  /// Ends the process and waits for it. No event follows. Returns how it ended.
  std::string end();
  /// Names a folder to remove if the process is killed before it can do so.
  void remove_at_end(std::filesystem::path folder) { scratch_ = std::move(folder); }
  /// The end of what it wrote on stderr.
  [[nodiscard]] const std::string& errors() const { return errors_; }

 private:
  void receive(std::string_view data);
  void keep_errors(std::string_view data);

  Events events_;
  pid_t pid_ = 0;
  int error_socket_ = -1;
  std::optional<Stream> messages_;
  std::optional<Stream> error_stream_;
  std::string pending_;
  std::string errors_;
  std::filesystem::path scratch_;
};

}  // namespace shardlens
