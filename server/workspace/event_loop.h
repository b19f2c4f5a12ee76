#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace shardlens {

/// Asio's loop, behind the little that the workspace needs of it. Timers and streams belong to the
/// thread that runs the loop, must not outlive it, and call nothing once they are destroyed.
class EventLoop {
 public:
  EventLoop();
  ~EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;

  /// Runs tasks until `stop` is called.
  void run();
  // These two may be called from any thread.
  void post(std::function<void()> task);
  void stop();

 private:
  friend class Timer;
  friend class Stream;
  struct State;
  std::unique_ptr<State> state_;
};

using Seconds = std::chrono::duration<double>;

class Timer {
 public:
  explicit Timer(EventLoop& loop) : loop_(loop) {}
  ~Timer() { cancel(); }
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

  /// Replaces what was waiting.
  void start(Seconds delay, std::function<void()> task);
  void cancel();
  [[nodiscard]] bool is_waiting() const;

 private:
  struct State;
  EventLoop& loop_;
  std::shared_ptr<State> state_;
};

/// One end of a pair of local sockets.
class Stream {
 public:
  /// Takes over `socket`. `on_data` gets what arrives, and at last, once, an empty text.
  Stream(EventLoop& loop, int socket, std::function<void(std::string_view)> on_data);
  ~Stream() { close(); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  /// Queues `text`. It is dropped if the other end has gone.
  void write(std::string text);
  void close();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shardlens
