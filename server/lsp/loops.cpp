#include "server/lsp/loops.h"

#include <exception>
#include <utility>

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>

namespace shardlens::lsp {

struct TaskLoop::State {
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> guard{context.get_executor()};
};

TaskLoop::TaskLoop() : state_(std::make_unique<State>()) {}
TaskLoop::~TaskLoop() = default;

void TaskLoop::post(std::function<void()> task) { asio::post(state_->context, std::move(task)); }

void TaskLoop::post_after(std::chrono::milliseconds delay, std::function<void()> task) {
  auto timer = std::make_shared<asio::steady_timer>(state_->context, delay);
  timer->async_wait([timer, task = std::move(task)](const std::error_code& cancelled) {
    if (!cancelled) task();
  });
}

void TaskLoop::run() { state_->context.run(); }
std::size_t TaskLoop::run_due() { return state_->context.poll(); }
void TaskLoop::stop() { state_->context.stop(); }

struct LatestJob::State {
  explicit State(Loops& loops) : loops(loops) {}

  Loops& loops;
  bool running = false;
  Job waiting;
};

LatestJob::LatestJob(Loops& loops) : state_(std::make_shared<State>(loops)) {}

void LatestJob::submit(Job job) {
  state_->waiting = std::move(job);
  if (!state_->running) start(state_);
}

bool LatestJob::idle() const { return !state_->running; }

void LatestJob::start(const std::shared_ptr<State>& state) {
  state->running = true;
  Loops& loops = state->loops;
  loops.background.post(
      [&loops, weak = std::weak_ptr(state), job = std::exchange(state->waiting, nullptr)] {
        std::function<void()> deliver;
        try {
          deliver = job();
        } catch (...) {
          deliver = [error = std::current_exception()] { std::rethrow_exception(error); };
        }
        loops.main.post([weak, deliver = std::move(deliver)] {
          const std::shared_ptr<State> state = weak.lock();
          if (!state) return;
          state->running = false;
          if (state->waiting) start(state);
          deliver();
        });
      });
}

}  // namespace shardlens::lsp
