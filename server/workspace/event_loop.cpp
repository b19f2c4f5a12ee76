#include "server/workspace/event_loop.h"

#include <deque>
#include <system_error>
#include <utility>
#include <vector>

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/local/stream_protocol.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <asio/write.hpp>

namespace shardlens {

struct EventLoop::State {
  asio::io_context context{1};
};

EventLoop::EventLoop() : state_(std::make_unique<State>()) {}
EventLoop::~EventLoop() = default;

void EventLoop::run() {
  const auto keep_running = asio::make_work_guard(state_->context);
  state_->context.run();
  state_->context.restart();
}

void EventLoop::post(std::function<void()> task) { asio::post(state_->context, std::move(task)); }

void EventLoop::stop() { state_->context.stop(); }

struct Timer::State {
  explicit State(asio::io_context& context) : timer(context) {}

  asio::steady_timer timer;
  std::function<void()> task;
};

void Timer::start(Seconds delay, std::function<void()> task) {
  cancel();
  state_ = std::make_shared<State>(loop_.state_->context);
  state_->task = std::move(task);
  state_->timer.expires_after(std::chrono::duration_cast<asio::steady_timer::duration>(delay));
  state_->timer.async_wait([state = state_](std::error_code) {
    if (const auto due = std::exchange(state->task, nullptr)) due();
  });
}

void Timer::cancel() {
  if (!state_) return;
  state_->task = nullptr;
  state_->timer.cancel();
  state_.reset();
}

bool Timer::is_waiting() const { return state_ && state_->task; }

struct Stream::State : std::enable_shared_from_this<State> {
  State(asio::io_context& context, int descriptor)
      : socket(context, asio::local::stream_protocol(), descriptor) {}

  void read() {
    socket.async_read_some(asio::buffer(buffer),
                           [self = shared_from_this()](std::error_code error, std::size_t size) {
                             if (!self->socket.is_open()) return;
                             self->on_data({self->buffer.data(), error ? 0 : size});
                             if (!error && self->socket.is_open()) self->read();
                           });
  }

  void write() {
    asio::async_write(socket, asio::buffer(queue.front()),
                      [self = shared_from_this()](std::error_code, std::size_t) {
                        self->queue.pop_front();
                        if (!self->queue.empty() && self->socket.is_open()) self->write();
                      });
  }

  asio::local::stream_protocol::socket socket;
  std::function<void(std::string_view)> on_data;
  std::vector<char> buffer = std::vector<char>(1 << 18);
  std::deque<std::string> queue;
};

Stream::Stream(EventLoop& loop, int socket, std::function<void(std::string_view)> on_data)
    : state_(std::make_shared<State>(loop.state_->context, socket)) {
  state_->on_data = std::move(on_data);
  state_->read();
}

void Stream::write(std::string text) {
  state_->queue.push_back(std::move(text));
  if (state_->queue.size() == 1) state_->write();
}

void Stream::close() {
  if (!state_->socket.is_open()) return;
  // Unlike closing alone, this reaches the other end even if a process has inherited the socket.
  ::shutdown(state_->socket.native_handle(), SHUT_RDWR);
  state_->socket.close();
}

}  // namespace shardlens
