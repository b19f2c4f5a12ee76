#include "server/workspace/scheduler.h"

#include <random>

#include <catch2/catch.hpp>

#include "server/workspace/live_target.h"
#include "server/workspace/rank_choice.h"
#include "tests/support/scripted_launcher.h"
#include "tests/support/temporary_folder.h"

namespace shardlens {
namespace {

using testing::Mailbox;
using testing::ScriptedLauncher;
using Run = ScriptedLauncher::Run;

/// A scheduler with one target, train.py, which imports model.py and reads a data file.
struct Editor {
  explicit Editor(int world_size = 1, bool dynamo = false) {
    request.target = {.name = "t", .script = script, .world_size = world_size};
    request.target.roots = {folder.path};
    request.stages.dynamo = dynamo;
    open();
  }

  void open() {
    scheduler.emplace(
        Scheduler::Callbacks{
            .on_update = [this](CaptureUpdate update) { updates.put(std::move(update)); },
            .on_busy = [this](const std::string&, bool now) { busy.put(now); }},
        RunOptions{.cache = folder.path / "cache"}, [this](EventLoop& loop) {
          auto launcher = std::make_unique<ScriptedLauncher>(loop);
          worker = launcher.get();
          return launcher;
        });
    scheduler->set_target("t", request);
  }

  /// What a worker would give.
  [[nodiscard]] RunResult result_of(const Run& run) const {
    RunResult result = result_of(run, run.spec.rank);
    for (const int rank : run.spec.reporting_ranks()) {
      if (rank != run.spec.rank) result.others.push_back(result_of(run, rank));
    }
    return result;
  }
  [[nodiscard]] RunResult result_of(const Run& run, int rank, std::vector<Fact> facts = {}) const {
    Trace trace{.rank = rank, .facts = std::move(facts)};
    trace.ending = Trace::Ending::kFinished;
    RunResult result{.inputs = {stamp_input(Input::Kind::kEntry, data)}, .repeatable = true};
    for (const std::string& path : {script, model}) {
      trace.files.push_back({path, *source_text(path, run.spec.buffers)});
      result.inputs.push_back(stamp_input(Input::Kind::kSource, path, run.spec.buffers));
    }
    result.trace = std::make_shared<const Trace>(std::move(trace));
    return result;
  }
  /// Ends the next whole run. This worker has no snapshot to go on from.
  Run finish_next() {
    Run run = worker->started.take();
    for (; run.spec.resume; run = worker->started.take()) worker->end(run, {});
    worker->end(run, result_of(run));
    return run;
  }
  /// Lets the capture that is due run to its end.
  CaptureUpdate capture() {
    REQUIRE(busy.take());
    finish_next();
    REQUIRE_FALSE(busy.take());
    return last_update();
  }
  CaptureUpdate last_update() {
    while (updates.size() > 1) updates.take();
    return updates.take();
  }
  bool stays_idle() {
    worker->settle();
    return busy.size() == 0 && worker->started.size() == 0;
  }

  testing::TemporaryFolder folder;
  std::string script = folder.write("train.py", "import model\n");
  std::string model = folder.write("model.py", "size = 1\n");
  std::string data = folder.write("data.json", "1");
  CaptureRequest request;
  Mailbox<CaptureUpdate> updates;
  Mailbox<bool> busy;
  ScriptedLauncher* worker = nullptr;
  std::optional<Scheduler> scheduler;
};

std::string model_text(const CaptureUpdate& update) {
  return update.capture.ranks.at(0)->files.at(1).text;
}

TEST_CASE("Dynamo starts once rank 0 has published ops") {
  Editor editor(3, true);
  const Run first = editor.worker->started.take();
  editor.worker->mark(first, std::make_shared<const Trace>(Trace{.ops = {Op{}}}));
  CHECK(editor.updates.take().capture.ranks.at(0)->ops.size() == 1);
  CHECK(editor.worker->started.take().spec.job == Job::kDynamo);
  CHECK(editor.worker->running() == 2);
}

TEST_CASE("stages are published as they end") {
  Editor editor(3, true);
  const Run first = editor.worker->started.take();
  editor.worker->mark(first, std::make_shared<const Trace>());
  CHECK(editor.updates.take().capture.ranks.at(0)->ending == Trace::Ending::kNotYet);
  CHECK(editor.worker->running() == 1);

  const RunResult result = editor.result_of(first);
  editor.worker->end(first, result);
  CHECK_FALSE(editor.updates.take().capture.finished);
  CHECK(editor.finish_next().spec.job == Job::kDynamo);
  const Capture so_far = editor.updates.take().capture;
  CHECK(so_far.dynamo);
  CHECK(so_far.ranks.at(0) == result.trace);
  const Run together = editor.worker->started.take();
  CHECK(together.spec.ranks == std::vector{0, 1, 2});
  CHECK(editor.updates.size() == 0);
  const RunResult of_all = editor.result_of(together);
  editor.worker->end(together, of_all);
  const CaptureUpdate last = editor.updates.take();
  CHECK(last.capture.finished);
  CHECK(last.capture.ranks.size() == 3);
  CHECK(last.capture.ranks.at(0) == of_all.trace);
  CHECK(last.files == std::vector{editor.data});
}

TEST_CASE("an edit cancels the running capture, and a burst of edits starts one") {
  Editor editor;
  const Run first = editor.worker->started.take();
  editor.scheduler->set_buffer(editor.script, "import model, os\n", 1);
  editor.worker->end(first, editor.result_of(first));
  CHECK(editor.updates.size() == 0);

  editor.scheduler->set_buffer(editor.script, "import model, sys\n", 2);
  while (editor.updates.size() == 0 || editor.updates.take().versions.at(editor.script) != 2) {
    CHECK(editor.worker->running() <= 1);
    editor.finish_next();
  }
  CHECK(editor.busy.take());
  CHECK_FALSE(editor.busy.take());
  CHECK(editor.stays_idle());
}

TEST_CASE("what leaves the tokens as they were captures nothing") {
  Editor editor;
  editor.capture();
  editor.scheduler->set_target("t", editor.request);
  editor.scheduler->set_buffer(editor.model, "size = 1\n", 1);
  editor.scheduler->set_buffer(editor.model, "# Small.\r\n\r\nsize  =  1  # For now.\r\n", 2);
  editor.scheduler->file_changed(editor.folder.write("model.py", "size = 1  # Saved.\n"));
  editor.scheduler->close_buffer(editor.model);
  editor.scheduler->set_buffer(editor.folder.path / "unrelated.py", "x = 1\n", 1);
  editor.scheduler->file_changed(editor.folder.write("notes.txt"));
  CHECK(editor.stays_idle());
}

TEST_CASE("a change of anything that was read captures again") {
  Editor editor;
  const std::uint64_t first = editor.capture().generation;
  editor.scheduler->set_buffer(editor.model, "size = 2\n", 7);
  const CaptureUpdate edited = editor.capture();
  CHECK(edited.generation > first);
  CHECK(edited.versions.at(editor.model) == 7);
  CHECK(model_text(edited) == "size = 2\n");

  editor.folder.write("model.py", "size = 3\n");
  editor.scheduler->close_buffer(editor.model);
  CHECK(model_text(editor.capture()) == "size = 3\n");
  editor.scheduler->file_changed(editor.folder.write("model.py", "size = 4\n"));
  CHECK(model_text(editor.capture()) == "size = 4\n");
  editor.scheduler->file_changed(editor.folder.write("data.json", "22"));
  CHECK(editor.capture().capture.finished);
  editor.scheduler->recapture("t");
  CHECK(editor.capture().capture.finished);
}

TEST_CASE("a run from a snapshot answers first, and is never the result") {
  Editor editor;
  editor.capture();
  editor.scheduler->set_buffer(editor.model, "size = 2\n", 1);
  const Run resumed = editor.worker->started.take();
  REQUIRE(resumed.spec.resume);
  editor.worker->mark(resumed, editor.result_of(resumed).trace);
  editor.worker->end(resumed, {});
  const CaptureUpdate early = editor.updates.take();
  CHECK(model_text(early) == "size = 2\n");
  CHECK_FALSE(early.capture.finished);
  editor.finish_next();
  const Capture whole = editor.last_update().capture;
  CHECK(whole.finished);
  CHECK(whole.ranks.at(0) != early.capture.ranks.at(0));
}

TEST_CASE("a file that turns out to be imported was edited meanwhile") {
  Editor editor;
  const Run first = editor.worker->started.take();
  editor.scheduler->set_buffer(editor.model, "size = 2\n", 1);
  editor.worker->end(first, editor.result_of(first));
  CHECK(model_text(editor.capture()) == "size = 2\n");
}

TEST_CASE("an undo and a reopened project come from the cache") {
  Editor editor;
  editor.capture();
  editor.scheduler->set_buffer(editor.model, "size = 2\n", 1);
  editor.capture();
  editor.scheduler->set_buffer(editor.model, "size = 1\n", 2);
  CHECK(model_text(editor.updates.take()) == "size = 1\n");
  CHECK(editor.worker->started.size() == 0);
  editor.open();
  CHECK(editor.updates.take().capture.finished);
  CHECK(editor.worker->started.size() == 0);
}

TEST_CASE("the ranks are cached together, and depend on all that they read") {
  Editor editor(2);
  editor.finish_next();
  editor.worker->started.take();
  editor.open();
  CHECK(editor.finish_next().spec.ranks == std::vector{0, 1});
  editor.open();
  CHECK(editor.last_update().capture.ranks.size() == 2);
  editor.worker->settle();
  CHECK(editor.worker->started.size() == 0);

  editor.scheduler->file_changed(editor.folder.write("data.json", "22"));
  CHECK(editor.finish_next().spec.ranks.empty());
  CHECK(editor.finish_next().spec.ranks == std::vector{0, 1});
}

TEST_CASE("a run that failed for want of other ranks is repeated with them") {
  Editor editor(32, true);
  editor.finish_next();
  const Run dynamo = editor.worker->started.take();
  CHECK(editor.finish_next().spec.ranks == std::vector{0, 31});
  const Fact lacking{.kind = "lacking", .fields = {{"ranks", std::vector<std::string>{"16"}}}};
  editor.worker->end(dynamo, editor.result_of(dynamo, 0, {lacking}));
  const Run again = editor.finish_next();
  CHECK(again.spec.job == Job::kDynamo);
  CHECK(again.spec.ranks == std::vector{0, 16});
  const Capture capture = editor.last_update().capture;
  CHECK((capture.finished && capture.dynamo->facts.empty()));
}

TEST_CASE("a failure ends the capture, and an edit of any of the project's files retries") {
  Editor editor(4, true);
  editor.worker->end(editor.worker->started.take(), {.failure = CaptureFailure{"it crashed"}});
  const Capture failed = editor.updates.take().capture;
  CHECK(failed.finished);
  CHECK(failed.failures.at(0).location.file == editor.script);
  CHECK(editor.worker->running() == 0);
  editor.scheduler->set_buffer(editor.model, "size = 2\n", 1);
  CHECK(editor.worker->started.take().spec.leading);
}

TEST_CASE("stages on request keep the rest, and last until the next edit") {
  Editor editor;
  const auto trace = editor.capture().capture.ranks.at(0);
  editor.scheduler->request_export("t", {});
  const Capture exported = editor.capture().capture;
  CHECK(exported.exported);
  CHECK(exported.ranks.at(0) == trace);

  editor.scheduler->request_export("t", {});
  CHECK(editor.busy.take());
  CHECK_FALSE(editor.busy.take());
  editor.scheduler->request_validation("t", {});
  CHECK(editor.worker->started.take().spec.job == Job::kValidate);
  editor.scheduler->cancel("t");
  CHECK(editor.worker->running() == 0);
  CHECK(editor.busy.take());
  CHECK_FALSE(editor.busy.take());
  const Capture cancelled = editor.last_update().capture;
  CHECK((cancelled.finished && cancelled.exported && !cancelled.validation));

  editor.scheduler->set_buffer(editor.model, "size = 2\n", 1);
  CHECK_FALSE(editor.capture().capture.exported);
}

TEST_CASE("through 2,000 edits, each result is of the text that its version names") {
  Editor editor;
  editor.capture();
  const auto text_of = [](std::int64_t version) { return "size = " + std::to_string(-version); };
  std::mt19937 random(9);
  for (int version = 1; version <= 2000; ++version) {
    editor.scheduler->set_buffer(editor.model, text_of(version), version);
    if (random() % 20 == 0) editor.scheduler->cancel("t");
    if (random() % 20 == 0) editor.scheduler->recapture("t");
    editor.worker->settle();
    while (random() % 4 != 0 && editor.worker->started.size() > 0) editor.finish_next();
    REQUIRE(editor.worker->running() <= 1);
  }
  editor.scheduler->recapture("t");
  for (std::int64_t version = 0; version < 2000;) {
    while (editor.updates.size() == 0) editor.finish_next();
    const CaptureUpdate update = editor.updates.take();
    REQUIRE(update.versions.at(editor.model) >= version);
    version = update.versions.at(editor.model);
    REQUIRE(model_text(update) == text_of(version));
  }
}

TEST_CASE("the pause follows the cost of a capture, within bounds") {
  CHECK(debounce_for(Seconds(0)) == Seconds(0.03));
  CHECK(debounce_for(Seconds(2)) == Seconds(0.2));
  CHECK(debounce_for(Seconds(90)) == Seconds(0.5));
}

TEST_CASE("in a large world, the ends of each axis and all stages are recorded") {
  Trace trace;
  CHECK(ranks_that_can_differ(trace, 3) == std::set{0, 1, 2});
  trace.groups = {{"tp", {0, 1, 2, 3}}, {"dp", {0, 4, 8, 12}}, {"pp", {0, 16, 32, 48}}};
  CHECK(ranks_that_can_differ(trace, 64) == std::set{0, 3, 12, 16, 32, 48, 63});
}

TEST_CASE("stages that show after the ranks were chosen are added, however many run") {
  Trace trace;
  trace.groups = {{"pp", {}}, {"stage", {}}};
  for (int stage = 0; stage < 64; ++stage) {
    trace.groups[0].ranks.push_back(stage);
    trace.groups[1].ranks.push_back(64 * stage);
  }
  RunSpec spec;
  spec.target.world_size = 4096;
  spec.ranks = {0, 4095};
  CHECK(ranks_overlooked(spec, {.trace = std::make_shared<const Trace>(trace)}).size() == 126);
}

}  // namespace
}  // namespace shardlens
