#include "server/workspace/worker.h"

#include <algorithm>
#include <exception>
#include <set>
#include <system_error>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/workspace/program.h"
#include "server/workspace/run_messages.h"
#include "server/workspace/validation_driver.h"

namespace shardlens {

namespace fs = std::filesystem;
using nlohmann::json;

namespace {

// The worker enforces a run's time-out. These are for a worker that no longer does.
constexpr Seconds kTimeToStart{600};
constexpr Seconds kTimeToAnswer{20};

constexpr const char* kTryAgain = "try again; `shardlens doctor` checks the installation";
constexpr const char* kReportIt = "this is a fault in shardlens: please report it";

/// The ranks have seen each other's values and files, so each depends on all that any read.
RunResult join_ranks(std::map<int, RunResult> results, int first) {
  RunResult joined = std::move(results.extract(first).mapped());
  std::set<Input> known(joined.inputs.begin(), joined.inputs.end());
  for (auto& [rank, result] : results) {
    for (Input& input : std::exchange(result.inputs, {})) {
      if (known.insert(input).second) joined.inputs.push_back(std::move(input));
    }
    joined.repeatable = joined.repeatable && result.repeatable;
    joined.others.push_back(std::move(result));
  }
  return joined;
}

}  // namespace

struct Worker::Run {
  Run(EventLoop& loop, RunSpec run_spec, RunEvents run_events)
      : spec(std::move(run_spec)), events(std::move(run_events)), watchdog(loop) {}

  RunSpec spec;
  RunEvents events;
  std::map<int, RunReceiver> receivers;    ///< By rank, once the run is sent.
  std::map<int, RunResult> results;        ///< Of the ranks that have ended.
  std::optional<ValidationDriver> driver;  ///< Set once a validation's job is ready.
  bool cancelled = false;
  Timer watchdog;
};

Worker::Worker(EventLoop& loop, const fs::path& python, const Environment& variables,
               const fs::path& cache, std::function<void()> on_change)
    : loop_(loop),
      python_(python),
      cache_(cache),
      on_change_(std::move(on_change)),
      start_up_(loop) {
  Environment environment = variables;
  environment.merge(inherited_environment());
  const auto on_end = [this](const std::string& how) {
    std::string last = last_line(process_->errors());
    if (!last.empty()) last = ": " + last;
    if (info_) {
      const bool said_why = how.starts_with("exited");
      return fail({fmt::format("the Python worker {}{}", how, said_why ? last : ""), kTryAgain});
    }
    fail({fmt::format("{} {} before it had imported torch{}", python_.string(), how, last),
          "check that it is a Python that can `import torch`, or name another with --python"});
  };
  try {
    const fs::path start = unpack_worker(cache, worker_files()) / "shardlens/worker/start.py";
    process_.emplace(
        loop, std::vector{python.string(), start.string()}, environment,
        WorkerProcess::Events{[this](std::string_view line) { receive(line); }, on_end});
    start_up_.start(kTimeToStart, [this] {
      fail({fmt::format("{} has not imported torch after {:g} s", python_.string(),
                        kTimeToStart.count()),
            kTryAgain});
    });
  } catch (const SetupError& error) {
    start_up_.start({}, [this, failure = error.failure()] { fail(failure); });
  }
}

Worker::~Worker() = default;

void Worker::start(RunId id, RunSpec spec, RunEvents events) {
  const auto run = std::make_shared<Run>(loop_, std::move(spec), std::move(events));
  runs_[id] = run;
  if (info_) send_run(id, *run);
}

void Worker::cancel(RunId id) {
  if (!info_ || failure_) {
    runs_.erase(id);
    return;
  }
  process_->send(cancel_message(id));
  if (const auto run = runs_.find(id); run != runs_.end() && !run->second->cancelled) {
    run->second->cancelled = true;
    watch(*run->second, kTimeToAnswer);
  }
}

int Worker::run_count(std::optional<Job> job) const {
  return static_cast<int>(std::ranges::count_if(
      runs_, [&](const auto& entry) { return !job || entry.second->spec.job == *job; }));
}

bool Worker::is_outdated() const {
  return libraries_ &&
         !std::ranges::all_of(*libraries_, [](const Input& input) { return is_current(input); });
}

void Worker::receive(std::string_view line) {
  try {
    // Until it is ready, a wrapper script or a start-up file may print anything.
    if (!info_ && !json::parse(line, nullptr, /*allow_exceptions=*/false).contains("type")) return;
    const MessageParser::Message parsed = parser_.parse(line);
    const json& message = *parsed.fields;
    if (message.at("type") == "ready") return become_ready(message);
    if (message.at("type") == "unusable") return fail({message.at("message"), message.at("help")});
    const RunId id = message.at("id");
    if (const auto found = runs_.find(id); found != runs_.end()) {
      const std::shared_ptr<Run> run = found->second;
      receive_for(id, *run, message, parsed.records.get());
    }
  } catch (const json::exception& error) {
    fail({fmt::format("the Python worker sent a broken message: {}", last_line(error.what())),
          kReportIt});
  }
}

void Worker::become_ready(const json& message) {
  start_up_.cancel();
  info_ = {message.at("python"), message.at("torch"), message.at("landlock"),
           message.value("namespaces", false), message.value("seccomp", false)};
  process_->remove_at_end(message.at("scratch").get<std::string>());
  Inputs libraries;
  for (const std::string path : message.at("files")) {
    std::error_code ignored;
    const bool is_folder = !path.ends_with(".py") && fs::is_directory(path, ignored);
    libraries.push_back(stamp_input(is_folder ? Input::Kind::kListing : Input::Kind::kEntry, path));
  }
  libraries_ = std::make_shared<const Inputs>(std::move(libraries));
  for (const auto& [id, run] : runs_) send_run(id, *run);
  on_change_();
}

void Worker::receive_for(RunId id, Run& run, const json& message, const json* records) {
  const json& type = message.at("type");
  const int rank = message.at("rank");
  RunReceiver& receiver = run.receivers.at(rank);
  if (type == "exit") {
    if (!run.cancelled) {
      run.results[rank] = receiver.finish(message);
      if (run.results.size() < run.receivers.size()) return;
      RunResult result = join_ranks(std::move(run.results), run.spec.rank);
      if (run.driver && result.trace) result.trace = run.driver->finish(*result.trace);
      result.libraries = libraries_;
      runs_.erase(id);
      run.events.on_end(std::move(result));
    }
    runs_.erase(id);
    return on_change_();
  }
  if (run.cancelled) return;
  if (type == "answer") {
    if (run.driver) return run.driver->take_answer(message);
    run.driver.emplace(loop_, id, run.spec,
                       [this](std::string line) { process_->send(std::move(line)); });
    return;
  }
  if (type == "output") return receiver.take_output(message);
  if (type == "inputs") {
    receiver.take_inputs(message);
    if (run.events.on_rank_end) run.events.on_rank_end();
    return;
  }
  try {
    if (receiver.take_records(records != nullptr ? *records : message.at("records")) &&
        run.events.on_mark) {
      run.events.on_mark(receiver.trace());
    }
  } catch (const BadRecord& error) {
    const bool too_long = dynamic_cast<const TraceTooLong*>(&error) != nullptr;
    cancel(id);
    run.events.on_end(
        run.receivers.at(run.spec.rank)
            .fail({fmt::format("the run's trace cannot be read: {}", error.what()),
                   too_long ? "give the target arguments for fewer layers or steps" : kReportIt}));
  }
}

void Worker::send_run(RunId id, Run& run) {
  for (const int rank : run.spec.reporting_ranks()) run.receivers.try_emplace(rank, run.spec);
  process_->send(run_message(id, run.spec, cache_));
  // Through the timer, since no event may come from within `start`.
  run.watchdog.start({}, [this, &run] {
    const auto sharing = static_cast<double>(std::max<std::size_t>(run.spec.ranks.size(), 1));
    watch(run, Seconds(run.spec.target.timeout * sharing) + kTimeToAnswer);
    if (run.events.on_start) run.events.on_start();
  });
}

void Worker::watch(Run& run, Seconds limit) {
  run.watchdog.start(limit, [this] { fail({"the Python worker does not answer", kTryAgain}); });
}

void Worker::fail(CaptureFailure failure) {
  if (failure_) return;
  failure_ = std::move(failure);
  start_up_.cancel();
  if (process_) process_->end();
  // One at a time, since a run's owner may cancel the others.
  while (!runs_.empty()) {
    const std::shared_ptr<Run> run = runs_.begin()->second;
    runs_.erase(runs_.begin());
    if (run->cancelled) continue;
    run->events.on_end(run->receivers.empty() ? RunResult{.failure = failure_}
                                              : run->receivers.at(run->spec.rank).fail(*failure_));
  }
  on_change_();
}

}  // namespace shardlens
