#include "server/workspace/validation_driver.h"

#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>

#include <nlohmann/json.hpp>

#include "server/analysis/validation/validate.h"
#include "server/workspace/worker_backend.h"

namespace shardlens {

namespace {

/// No answer will come. It is no `std::exception`, since it is not the validation's outcome.
struct Abandoned {};

template <typename T>
T stage_option(const JobOptions& options, const std::string& name, const T& otherwise) {
  const auto found = options.find(name);
  return found == options.end() ? otherwise : std::get<T>(found->second);
}

validation::Options validation_options(const RunSpec& spec) {
  const validation::Options usual;
  return {.world_size = spec.target.world_size,
          .backend = stage_option(spec.options, "backend", usual.backend),
          .device = stage_option(spec.options, "device", usual.device),
          .cuda_graph = stage_option(spec.options, "cuda_graph", usual.cuda_graph),
          .has_reference = !spec.target.reference.empty(),
          .exported = stage_option(spec.options, "exported", usual.exported),
          .pass_name = stage_option(spec.options, "pass_name", usual.pass_name)};
}

}  // namespace

struct ValidationDriver::State {
  std::function<void(std::string)> send;  ///< Of the loop's thread; empty once it has stopped.
  std::optional<Trace> outcome;           ///< Of the validation's thread, until that is joined.

  std::mutex mutex;
  std::condition_variable changed;
  std::optional<nlohmann::json> answer;
  bool abandoned = false;

  nlohmann::json await_answer() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [this] { return answer || abandoned; });
    if (abandoned) throw Abandoned();  // NOLINT(bugprone-std-exception-baseclass)
    return *std::exchange(answer, std::nullopt);
  }
};

ValidationDriver::ValidationDriver(EventLoop& loop, RunId id, const RunSpec& spec,
                                   std::function<void(std::string)> send)
    : state_(std::make_shared<State>()) {
  state_->send = std::move(send);
  thread_ = std::thread([&loop, id, state = state_, options = validation_options(spec)] {
    const auto tell = [&](nlohmann::json question) {
      const nlohmann::json message = {{"type", "ask"}, {"id", id}, {"body", std::move(question)}};
      loop.post(
          [state, line = message.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)] {
            if (state->send) state->send(line);
          });
    };
    const auto backend = worker_backend([&](nlohmann::json question) {
      tell(std::move(question));
      return state->await_answer();
    });
    try {
      state->outcome = validation::validate(*backend, options);
      tell({{"question", "finish"}});
    } catch (const Abandoned&) {
      // The job's own trace, or the lack of its end, tells why.
    }
  });
}

ValidationDriver::~ValidationDriver() { stop(); }

void ValidationDriver::take_answer(const nlohmann::json& message) {
  const std::scoped_lock lock(state_->mutex);
  state_->answer = message;
  state_->changed.notify_one();
}

std::shared_ptr<const Trace> ValidationDriver::finish(const Trace& job) {
  stop();
  const bool is_whole = state_->outcome && job.ending == Trace::Ending::kFinished;
  auto trace = std::make_shared<Trace>(is_whole ? std::move(*state_->outcome) : Trace());
  trace->world_size = job.world_size;
  trace->torch_version = job.torch_version;
  if (!is_whole && job.ending != Trace::Ending::kNotYet) trace->ending = Trace::Ending::kStopped;
  for (Fact fact : job.facts) {
    fact.frame = fact.op = kNone;
    trace->facts.push_back(std::move(fact));
  }
  return trace;
}

void ValidationDriver::stop() {
  state_->send = nullptr;
  {
    const std::scoped_lock lock(state_->mutex);
    state_->abandoned = true;
    state_->changed.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

}  // namespace shardlens
