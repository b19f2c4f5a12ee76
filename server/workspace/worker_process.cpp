#include "server/workspace/worker_process.h"

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <thread>
#include <utility>

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "server/workspace/setup_error.h"

namespace shardlens {

namespace {

constexpr std::size_t kKeptErrorBytes = 8 << 10;
constexpr Seconds kTimeToEnd{5};

std::array<int, 2> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) {
    throw SetupError(fmt::format("cannot start the worker: {}", std::strerror(errno)),
                     "raise the limit on open files, `ulimit -n`");
  }
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  return ends;
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// Returns 0, or the number of the error.
int spawn(pid_t& pid, std::vector<std::string> command, const Environment& environment,
          int messages, int errors) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : environment) variables.push_back(name + '=' + value);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, messages, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, messages, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors, STDERR_FILENO);

  // Its own session keeps Ctrl-C from killing it before it has cleaned up, and hides the terminal.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);

  const int error = posix_spawn(&pid, command.front().c_str(), &actions, &attributes,
                                pointers_to(command).data(), pointers_to(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

/// Leaves the process unreaped, so that its id cannot be given to another meanwhile.
bool ends_cleanly(pid_t pid) {
  const auto deadline = std::chrono::steady_clock::now() + kTimeToEnd;
  kill(pid, SIGCONT);
  while (std::chrono::steady_clock::now() < deadline) {
    siginfo_t state{};
    if (waitid(P_PID, pid, &state, WEXITED | WNOHANG | WNOWAIT) != 0) return errno == ECHILD;
    if (state.si_pid == pid) return state.si_code == CLD_EXITED;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

void kill_session(pid_t leader) {
  kill(-leader, SIGKILL);
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error);
       !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    const auto pid = static_cast<pid_t>(std::strtol(entry->path().filename().c_str(), nullptr, 10));
    if (pid > 0 && getsid(pid) == leader) kill(pid, SIGKILL);
  }
}

std::string describe_status(int status) {
  // The worker's first process passes on its child's signal as a shell does.
  const int code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  if (code <= 128 || code >= 128 + NSIG) return fmt::format("exited with status {}", code);
  return fmt::format("was killed by signal {} ({})", code - 128, strsignal(code - 128));
}

}  // namespace

WorkerProcess::WorkerProcess(EventLoop& loop, const std::vector<std::string>& command,
                             const Environment& environment, Events events)
    : events_(std::move(events)) {
  const auto [messages, their_messages] = socket_pair();
  const auto [errors, their_errors] = socket_pair();
  messages_.emplace(loop, messages, [this](std::string_view data) { receive(data); });
  error_stream_.emplace(loop, errors, [this](std::string_view data) { keep_errors(data); });
  error_socket_ = errors;
  const int error = spawn(pid_, command, environment, their_messages, their_errors);
  close(their_messages);
  close(their_errors);
  if (error != 0) {
    throw SetupError(fmt::format("cannot start {}: {}", command.front(), std::strerror(error)),
                     "name a working interpreter, with --python or the `python` key");
  }
}

WorkerProcess::~WorkerProcess() { end(); }

std::string WorkerProcess::end() {
  if (pid_ == 0) return "had ended";
  messages_->close();
  if (!ends_cleanly(pid_)) kill_session(pid_);
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  std::string last_words(kKeptErrorBytes * 32, '\0');
  const ssize_t size = recv(error_socket_, last_words.data(), last_words.size(), MSG_DONTWAIT);
  if (size > 0) keep_errors(std::string_view(last_words).substr(0, size));
  error_stream_->close();
  std::error_code ignored;
  if (!scratch_.empty()) std::filesystem::remove_all(scratch_, ignored);
  return describe_status(status);
}

void WorkerProcess::receive(std::string_view data) {
  if (data.empty()) return events_.on_end(end());
  for (std::size_t stop = 0; pid_ != 0 && (stop = data.find('\n')) != std::string_view::npos;) {
    const std::string line = std::exchange(pending_, {}).append(data.substr(0, stop));
    data.remove_prefix(stop + 1);
    if (!line.empty()) events_.on_line(line);
  }
  pending_ += data;
  if (pid_ != 0 && pending_.size() > kMaxLineBytes) {
    end();
    events_.on_end(fmt::format("sent a message of more than {} MiB", kMaxLineBytes >> 20));
  }
}

void WorkerProcess::keep_errors(std::string_view data) {
  errors_ += data;
  if (errors_.size() > kKeptErrorBytes) errors_.erase(0, errors_.size() - kKeptErrorBytes);
}

}  // namespace shardlens
