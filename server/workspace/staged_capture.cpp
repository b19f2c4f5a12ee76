#include "server/workspace/staged_capture.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <string>

#include <fmt/format.h>

#include "server/workspace/rank_choice.h"

namespace shardlens {

namespace {

std::string activity(Job job, int rank) {
  switch (job) {
    case Job::kRecord:
      return fmt::format("recording rank {}", rank);
    case Job::kDynamo:
      return "finding graph breaks";
    case Job::kExport:
      return "exporting the joint graph";
    case Job::kValidate:
      return "validating";
  }
  return {};
}

/// Whether other runs could show more than a repeat of what stopped this one.
bool is_worth_following(const RunResult& leading) {
  return !leading.failure && !leading.timed_out && leading.trace &&
         (leading.trace->ending == Trace::Ending::kFinished || !leading.trace->ops.empty());
}

/// The file that a `module` target ran: the outermost of its last stack. The trace's first file
/// may be a package's `__init__.py`.
std::string entry_file(const Trace& trace) {
  Id frame = trace.frames.empty() ? kNone : static_cast<Id>(trace.frames.size() - 1);
  while (frame != kNone && trace.frames[frame].caller != kNone) frame = trace.frames[frame].caller;
  return trace.location_of_frame(frame).file;
}

std::optional<std::string> latest_progress(const Trace& trace) {
  for (auto fact = trace.facts.rbegin(); fact != trace.facts.rend(); ++fact) {
    if (fact->kind == "progress") return fact->text("message");
  }
  return std::nullopt;
}

}  // namespace

StagedCapture::StagedCapture(Launcher& launcher, RunCache& cache, CaptureRequest request,
                             Buffers buffers, Options options, Events events)
    : launcher_(launcher),
      cache_(cache),
      request_(std::move(request)),
      buffers_(std::move(buffers)),
      options_(options),
      events_(std::move(events)) {}

StagedCapture::~StagedCapture() {
  drop([](Key, const Run&) { return true; });
}

void StagedCapture::proceed(Stages stages) {
  request_.stages = std::move(stages);
  const auto needed = wanted();
  drop([&](Key key, const Run& run) {
    return std::ranges::count(needed, std::pair(key, run.options)) == 0;
  });
  advance();
  const auto has_ended = [](const auto& entry) { return entry.second.ended; };
  if (!is_running() || std::ranges::any_of(runs_, has_ended)) events_.on_update();
}

void StagedCapture::forget(Job job) {
  drop([&](Key key, const Run&) { return key.first == job; });
}

void StagedCapture::give_up() {
  drop([this](Key key, const Run& run) {
    if (!run.ended && key.first == Job::kExport) request_.stages.exported.reset();
    if (!run.ended && key.first == Job::kValidate) request_.stages.validation.reset();
    return !run.ended;
  });
}

bool StagedCapture::is_running() const {
  return std::ranges::any_of(runs_, [](const auto& entry) { return !entry.second.ended; });
}

Capture StagedCapture::capture() const {
  const Target& target = request_.target;
  Capture capture{.target = target.name,
                  .script = target.script.string(),
                  .world_size = target.world_size,
                  .finished = true};
  for (const auto& [key, options] : wanted()) {
    const auto found = runs_.find(key);
    capture.finished = capture.finished && found != runs_.end() && found->second.ended;
    if (found == runs_.end()) continue;
    const auto [job, rank] = key;
    const RunResult& result = found->second.result;
    if (job == Job::kRecord && result.trace) capture.ranks[rank] = result.trace;
    if (job == Job::kDynamo) capture.dynamo = result.trace;
    if (job == Job::kExport) capture.exported = result.trace;
    if (job == Job::kValidate) capture.validation = result.trace;
    const bool is_first = key == kLeading || stages().ranks.empty();
    if (is_first) capture.output = result.output;
    if (capture.script.empty() && result.trace) capture.script = entry_file(*result.trace);
    if (!result.failure) continue;
    CaptureFailure failure = *result.failure;
    if (failure.location.file.empty()) failure.location.file = capture.script;
    const auto is_same = [&](const CaptureFailure& other) {
      return other.message.starts_with(failure.message) && other.location == failure.location;
    };
    if (std::ranges::any_of(capture.failures, is_same)) continue;
    if (!is_first && found->second.id != 0) failure.message += ", while " + activity(job, rank);
    capture.failures.push_back(std::move(failure));
  }
  return capture;
}

std::vector<const Input*> StagedCapture::inputs() const {
  std::vector<const Input*> inputs;
  std::set<std::pair<Input::Kind, std::string_view>> seen;
  for (const auto& [key, run] : runs_) {
    for (const Input& input : run.result.inputs) {
      if (seen.emplace(input.kind, input.path).second) inputs.push_back(&input);
    }
  }
  return inputs;
}

const StagedCapture::Run* StagedCapture::leading_run() const {
  const auto found = runs_.find(kLeading);
  return found == runs_.end() ? nullptr : &found->second;
}

std::vector<std::pair<StagedCapture::Key, JobOptions>> StagedCapture::wanted() const {
  std::vector<std::pair<Key, JobOptions>> wanted;
  std::set<int> ranks(stages().ranks.begin(), stages().ranks.end());
  if (!ranks.empty()) {
    wanted.push_back({kLeading, {}});
    const Run* leading = leading_run();
    if (leading == nullptr || !(leading->ended || leading->is_repeat)) return wanted;
    if (!is_worth_following(leading->result)) return wanted;
    if (stages().other_ranks) {
      ranks.merge(ranks_that_can_differ(*leading->result.trace, request_.target.world_size));
    }
    ranks.erase(0);
  }
  // What somebody waits for comes first, and then the longest run.
  if (const auto& stage = stages().exported) {
    wanted.push_back({{Job::kExport, stage->rank}, stage->options});
  }
  if (const auto& stage = stages().validation) {
    wanted.push_back({{Job::kValidate, 0}, stage->options});
  }
  if (stages().dynamo) wanted.push_back({{Job::kDynamo, 0}, {}});
  for (const int rank : ranks) wanted.push_back({{Job::kRecord, rank}, {}});
  return wanted;
}

RunSpec StagedCapture::spec_of(Key key, const JobOptions& options) const {
  RunSpec spec{request_.python, request_.target, key.first, key.second, options, buffers_};
  spec.leading = key == kLeading;
  if (spec.rank != 0 && leading_run() != nullptr) spec.follows = leading_run()->id;
  return spec;
}

void StagedCapture::advance() {
  const bool had_leading = leading_run() != nullptr;
  for (const auto& [key, options] : wanted()) {
    if (!runs_.contains(key)) begin(key, options);
  }
  // If it came from the cache it has ended already, and the others are wanted now.
  if (!had_leading && leading_run() != nullptr) advance();
}

void StagedCapture::begin(Key key, const JobOptions& options) {
  const int rank = key.second;
  const int world_size = request_.target.world_size;
  if (rank < 0 || rank >= world_size) {
    runs_[key] = {.options = options, .ended = true};
    runs_[key].result.failure = {fmt::format("there is no rank {}", rank),
                                 fmt::format("the ranks are 0 to {}", world_size - 1)};
    return;
  }
  const bool follows = rank != 0 && leading_run() != nullptr;
  if (follows && !leading_run()->ended) return;
  auto cached = options_.read_cache ? cache_.find(spec_of(key, options), verdicts_) : std::nullopt;
  if (cached) {
    runs_[key] = {.options = options, .ended = true, .result = std::move(*cached)};
  } else if (follows && leading_run()->id == 0) {
    // This rank may need what rank 0 wrote or broadcast, which the cache does not keep.
    runs_.at(kLeading).is_repeat = true;
    launch(kLeading);
  } else {
    runs_[key] = {.options = options};
    launch(key);
  }
}

void StagedCapture::launch(Key key) {
  const bool is_first =
      std::ranges::all_of(runs_, [](const auto& run) { return run.second.id == 0; });
  Run& run = runs_.at(key);
  RunEvents events;
  events.on_start = [this, key, &run] {
    run.started = std::chrono::steady_clock::now();
    report(activity(key.first, key.second));
  };
  events.on_end = [this, key](RunResult result) { end(key, std::move(result)); };
  if ((key == kLeading && options_.publish_marks && !run.is_repeat) ||
      key.first == Job::kValidate) {
    events.on_mark = [this, &run](std::shared_ptr<const Trace> trace) {
      if (const auto message = latest_progress(*trace)) report(*message);
      run.result.trace = std::move(trace);
      if (options_.publish_marks) events_.on_update();
    };
  }
  run.ended = false;
  run.id = launcher_.start(spec_of(key, run.options), std::move(events));
  if (is_first) report("starting Python");
}

void StagedCapture::end(Key key, RunResult result) {
  Run& run = runs_.at(key);
  run.ended = true;
  if (key == kLeading && !result.failure) cost_ = std::chrono::steady_clock::now() - run.started;
  if (!run.is_repeat) run.result = result;
  const RunSpec spec = spec_of(key, run.options);
  advance();
  const auto is_unfinished_peer = [&](const auto& entry) {
    return entry.first.first == key.first && !entry.second.ended;
  };
  if (key == kLeading || std::ranges::none_of(runs_, is_unfinished_peer)) events_.on_update();

  if (spec.follows != 0) {
    const RunResult& leading = leading_run()->result;
    const std::set<Input> own(result.inputs.begin(), result.inputs.end());
    std::ranges::copy_if(leading.inputs, std::back_inserter(result.inputs),
                         [&](const Input& input) { return !own.contains(input); });
    result.repeatable = result.repeatable && leading.repeatable;
  }
  // Without rank 0 before it, a rank may run differently.
  if (spec.rank == 0 || spec.follows != 0) cache_.store(spec, result);
}

void StagedCapture::drop(const std::function<bool(Key, const Run&)>& is_dropped) {
  std::erase_if(runs_, [&](const auto& entry) {
    const auto& [key, run] = entry;
    if (!is_dropped(key, run)) return false;
    if (run.id != 0) launcher_.cancel(run.id);
    return true;
  });
}

void StagedCapture::report(std::string message) const {
  if (!events_.on_progress) return;
  const auto done = std::ranges::count_if(runs_, [](const auto& run) { return run.second.ended; });
  events_.on_progress({request_.target.name, std::move(message), static_cast<int>(done),
                       static_cast<int>(runs_.size())});
}

}  // namespace shardlens
