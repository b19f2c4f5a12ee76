#include "server/workspace/staged_capture.h"

#include <algorithm>
#include <set>
#include <string>

#include <fmt/format.h>

#include "server/workspace/rank_choice.h"

namespace shardlens {

namespace {

constexpr int kMostAttempts = 3;
constexpr double kLongestPreview = 60;

std::string activity(Job job, int rank, std::size_t others = 0) {
  switch (job) {
    case Job::kRecord:
      return others == 0 ? fmt::format("recording rank {}", rank)
                         : fmt::format("recording rank {} and {} more", rank, others);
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
  if (leading.failure || !leading.trace) return false;
  const Trace& trace = *leading.trace;
  // The time may have run out just after the end, and then no finding says that ranks are missing.
  if (trace.ending == Trace::Ending::kFinished || trace.has_fact("scouted")) return true;
  return !leading.timed_out && (!trace.ops.empty() || !ranks_lacking(trace).empty());
}

/// The file that a `module` target ran: the outermost of its last stack. The trace's first file
/// may be a package's `__init__.py`.
std::string entry_file(const Trace& trace) {
  Id frame = trace.frames.empty() ? kNone : static_cast<Id>(trace.frames.size() - 1);
  while (frame != kNone && trace.frames[frame].caller != kNone) frame = trace.frames[frame].caller;
  return trace.location_of_frame(frame).file;
}

/// The installed files that hold a training loop in which the run had to be stopped.
std::set<std::string> loops_not_left(const Trace& trace) {
  const auto limit = std::ranges::find(trace.facts, "limit", &Fact::kind);
  if (limit == trace.facts.end()) return {};
  const std::vector<std::string> files = limit->list("loops");
  return {files.begin(), files.end()};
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
      options_(std::move(options)),
      events_(std::move(events)) {}

StagedCapture::~StagedCapture() {
  drop([](Key, const Run&) { return true; });
}

void StagedCapture::proceed(Stages stages) {
  request_.stages = std::move(stages);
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
  for (const auto& [key, order] : wanted()) {
    if (key == kPreview) continue;
    const auto found = runs_.find(key);
    capture.finished = capture.finished && found != runs_.end() && found->second.ended;
    const bool is_replaced =
        key == kAlone && (has_scouted() || (ended_run(kTogether) != nullptr &&
                                            ended_run(kTogether)->result.trace != nullptr));
    if (found != runs_.end() && !is_replaced) add_ranks(capture, key, found->second);
  }
  if (ended_run(leading()) == nullptr && !stages().ranks.empty()) {
    capture.finished = false;
    const auto first = capture.ranks.find(0);
    if (preview() &&
        (first == capture.ranks.end() || first->second->ops.size() < preview()->ops.size())) {
      capture.ranks[0] = preview();
    }
  }
  return capture;
}

void StagedCapture::add_ranks(Capture& capture, Key key, const Run& run) const {
  const Job job = key.first;
  const std::vector<int> ranks = spec_of(key).reporting_ranks();
  for (std::size_t index = 0; index <= run.result.others.size(); ++index) {
    const RunResult& result = index == 0 ? run.result : run.result.others[index - 1];
    if (job == Job::kRecord && result.trace) capture.ranks[ranks[index]] = result.trace;
    if (job == Job::kDynamo) capture.dynamo = result.trace;
    if (job == Job::kExport) capture.exported = result.trace;
    if (job == Job::kValidate) capture.validation = result.trace;
    const bool is_first = index == 0 && (job == Job::kRecord || stages().ranks.empty());
    if (is_first && !result.output.empty()) capture.output = result.output;
    if (capture.script.empty() && result.trace) capture.script = entry_file(*result.trace);
    if (!result.failure) continue;
    CaptureFailure failure = *result.failure;
    if (failure.location.file.empty()) failure.location.file = capture.script;
    const auto is_same = [&](const CaptureFailure& other) {
      return other.message.starts_with(failure.message) && other.location == failure.location;
    };
    if (std::ranges::any_of(capture.failures, is_same)) continue;
    if (!is_first && run.id != 0) failure.message += ", while " + activity(job, ranks[index]);
    capture.failures.push_back(std::move(failure));
  }
}

std::vector<const Input*> StagedCapture::inputs() const {
  std::vector<const Input*> inputs;
  std::set<std::pair<Input::Kind, std::string_view>> seen;
  for (const auto& [key, run] : runs_) {
    for (const Input& input : run.result.inputs) {
      if (input.is_on_disk() && seen.emplace(input.kind, input.path).second)
        inputs.push_back(&input);
    }
    if (!run.result.libraries) continue;
    for (const Input& input : *run.result.libraries) {
      const bool shows_installs =
          input.kind == Input::Kind::kListing || input.path.ends_with(".pth");
      if (shows_installs && seen.emplace(input.kind, input.path).second) inputs.push_back(&input);
    }
  }
  return inputs;
}

const StagedCapture::Run* StagedCapture::ended_run(Key key) const {
  const auto found = runs_.find(key);
  return found == runs_.end() || !found->second.ended ? nullptr : &found->second;
}

const std::shared_ptr<const Trace>& StagedCapture::preview() const {
  static const std::shared_ptr<const Trace> kNoTrace;
  const auto found = runs_.find(kPreview);
  return found == runs_.end() ? kNoTrace : found->second.result.trace;
}

bool StagedCapture::has_snapshot() const { return preview() && !has_restarted_; }

/// Where all ranks will run, and early results are unwanted or there, rank 0 need not run alone.
StagedCapture::Key StagedCapture::leading() const {
  const int size = request_.target.world_size;
  const bool all_run = stages().other_ranks && size > 1 && size <= kAllRanksUpTo;
  return all_run && (!options_.publish_marks || has_snapshot()) ? kTogether : kAlone;
}

/// Whether rank 0 ran alone only until it had shown its groups.
bool StagedCapture::has_scouted() const {
  const Run* alone = ended_run(kAlone);
  return alone != nullptr && alone->result.trace && alone->result.trace->has_fact("scouted");
}

StagedCapture::Order StagedCapture::leading_order() const {
  const int size = request_.target.world_size;
  if (leading() == kTogether) return {.ranks = ranks_together({}, stages(), size)};
  const bool is_followed = stages().other_ranks && size > 1;
  if (is_followed && !options_.publish_marks) return {.options = {{"scout", true}}};
  return {};
}

/// Until the forward pass has been published, no other run may slow it down.
bool StagedCapture::is_first_answer_due() const {
  const auto alone = runs_.find(kAlone);
  return options_.publish_marks && !preview() &&
         (alone == runs_.end() || !alone->second.result.trace ||
          alone->second.result.trace->ops.empty());
}

std::vector<std::pair<StagedCapture::Key, StagedCapture::Order>> StagedCapture::wanted() const {
  std::vector<std::pair<Key, Order>> wanted;
  std::set<int> together;
  if (!stages().ranks.empty()) {
    if (options_.resume) {
      wanted.push_back({kPreview, {}});
      if (ended_run(kPreview) == nullptr && !preview() && !has_restarted_) return wanted;
    }
    const Key first = leading();
    wanted.push_back({first, leading_order()});
    const Run* run = ended_run(first);
    // On few cores, the gradients of the preview come before the results that nobody waits for.
    if (run == nullptr && options_.resume && ended_run(kPreview) == nullptr) return wanted;
    if (run == nullptr && first == kAlone) {
      if (stages().dynamo && !is_first_answer_due()) wanted.push_back({{Job::kDynamo, 0}, {}});
      return wanted;
    }
    if (run != nullptr && !is_worth_following(run->result)) return wanted;
    if (first == kAlone) {
      together = ranks_together(*run->result.trace, stages(), request_.target.world_size);
    }
  }
  // What somebody waits for comes first, and then the longest run.
  if (const auto& stage = stages().exported) {
    // Another rank may need what rank 0 writes or broadcasts.
    const auto ranks = stage->rank == 0 ? std::set<int>() : std::set{0, stage->rank};
    wanted.push_back({{Job::kExport, stage->rank}, {stage->options, ranks}});
  }
  if (const auto& stage = stages().validation) {
    wanted.push_back({{Job::kValidate, 0}, {stage->options}});
  }
  if (stages().dynamo) wanted.push_back({{Job::kDynamo, 0}, {}});
  if (together.size() > 1) wanted.push_back({kTogether, {.ranks = std::move(together)}});
  return wanted;
}

RunSpec StagedCapture::spec_of(Key key) const {
  const Run& run = runs_.at(key);
  const int rank = std::max(key.second, 0);
  RunSpec spec{request_.python, request_.target, key.first, rank, run.order.options, buffers_};
  spec.leading = key == leading() || key == kPreview;
  spec.resume = key == kPreview;
  if (spec.resume || (key == kAlone && !has_snapshot())) spec.snapshot = options_.snapshot;
  // A thread that the fork has lost may hold a lock.
  if (spec.resume) spec.target.timeout = std::min(spec.target.timeout, kLongestPreview);
  spec.library_loops = run.library_loops;
  std::set<int> ranks = run.order.ranks;
  ranks.insert(run.added_ranks.begin(), run.added_ranks.end());
  if (!ranks.empty()) ranks.insert(rank);
  spec.ranks.assign(ranks.begin(), ranks.end());
  return spec;
}

void StagedCapture::advance() {
  // A run that comes from the cache has ended already, and others are wanted then.
  for (bool begun = true; std::exchange(begun, false);) {
    const auto needed = wanted();
    drop([&](Key key, const Run& run) {
      return std::ranges::count(needed, std::pair(key, run.order)) == 0;
    });
    const auto next = std::ranges::find_if(
        needed, [&](const auto& entry) { return !runs_.contains(entry.first); });
    if (next != needed.end()) {
      runs_[next->first] = {.order = next->second};
      begin(next->first);
      begun = true;
    }
  }
}

void StagedCapture::begin(Key key) {
  runs_.at(key).library_loops = library_loops_;
  runs_.at(key).ended_ranks = 0;
  const RunSpec spec = spec_of(key);
  const int world_size = request_.target.world_size;
  const auto unknown =
      std::ranges::find_if(spec.ranks, [&](int rank) { return rank < 0 || rank >= world_size; });
  if (unknown != spec.ranks.end()) {
    accept(key, {.failure = CaptureFailure{fmt::format("there is no rank {}", *unknown),
                                           fmt::format("the ranks are 0 to {}", world_size - 1)}});
  } else if (auto cached = options_.read_cache ? cache_.find(spec, verdicts_) : std::nullopt) {
    // With the whole answer at hand, no preview is needed.
    accept(key, key == kPreview ? RunResult{} : std::move(*cached));
  } else {
    launch(key);
  }
}

void StagedCapture::launch(Key key) {
  const bool is_first =
      std::ranges::all_of(runs_, [](const auto& run) { return run.second.id == 0; });
  Run& run = runs_.at(key);
  RunSpec spec = spec_of(key);
  RunEvents events;
  const std::string doing = activity(spec.job, spec.rank, spec.reporting_ranks().size() - 1);
  if (spec.reporting_ranks().size() > 1) {
    events.on_rank_end = [this, &run, doing] {
      ++run.ended_ranks;
      report(doing);
    };
  }
  events.on_start = [this, &run, doing] {
    run.started = std::chrono::steady_clock::now();
    report(doing);
  };
  events.on_end = [this, key](const RunResult& result) { end(key, result); };
  if ((key == kAlone && options_.publish_marks) || key == kPreview || key.first == Job::kValidate) {
    events.on_mark = [this, &run](std::shared_ptr<const Trace> trace) {
      if (const auto message = latest_progress(*trace)) report(*message);
      // The first mark of a restart only says that it has begun.
      if (trace->has_fact("restarted") && !std::exchange(has_restarted_, true)) return advance();
      run.result.trace = std::move(trace);
      advance();
      if (options_.publish_marks) events_.on_update();
    };
  }
  run.id = launcher_.start(std::move(spec), std::move(events));
  if (is_first) report("starting Python");
}

void StagedCapture::end(Key key, const RunResult& result) {
  const RunSpec spec = spec_of(key);
  if (key == kPreview) {
    Run& run = runs_.at(key);
    run.ended = true;
    // Only an error of the script is news. The rest has come with the marks.
    const bool has_raised = result.trace && result.trace->ending == Trace::Ending::kRaised;
    if (has_raised) run.result.trace = result.trace;
    advance();
    if (has_raised) events_.on_update();
    return;
  }
  if (key == kAlone && !result.failure) {
    cost_ = std::chrono::steady_clock::now() - runs_.at(key).started;
  }
  accept(key, result);
  const bool has_ended = runs_.at(key).ended;
  advance();
  if (has_ended) events_.on_update();
  cache_.store(spec, result);
}

void StagedCapture::accept(Key key, RunResult result) {
  Run& run = runs_.at(key);
  const bool follows_scout = key == kTogether && has_scouted();
  std::set<int> further = key == kAlone ? std::set<int>() : ranks_to_add(spec_of(key), result);
  // A whole run of rank 0 alone would have shown what it lacks, which counts as no attempt.
  if (!further.empty() && ++run.attempts >= kMostAttempts + (follows_scout ? 1 : 0))
    further.clear();
  if (follows_scout) further.merge(ranks_overlooked(spec_of(key), result));
  if (!further.empty()) {
    run.added_ranks.merge(further);
    return begin(key);
  }
  if (result.trace) library_loops_.merge(loops_not_left(*result.trace));
  if (run.library_loops.empty() && !library_loops_.empty() && result.trace &&
      !loops_not_left(*result.trace).empty()) {
    return begin(key);
  }
  run.ended = true;
  run.result = std::move(result);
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
  Progress progress{request_.target.name, std::move(message)};
  for (const auto& [key, run] : runs_) {
    const auto ranks = static_cast<int>(spec_of(key).reporting_ranks().size());
    progress.done += run.ended ? ranks : run.ended_ranks;
    progress.total += ranks;
  }
  events_.on_progress(progress);
}

}  // namespace shardlens
