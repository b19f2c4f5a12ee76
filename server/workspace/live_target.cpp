#include "server/workspace/live_target.h"

#include <algorithm>
#include <utility>

#include "server/workspace/files.h"

namespace shardlens {

namespace {

constexpr Seconds kPauseBeforePreview{0.02};

bool is_installed(const std::string& path) {
  return path.find("/site-packages") != std::string::npos ||
         path.find("/dist-packages") != std::string::npos ||
         path.find("/lib/python3") != std::string::npos;
}

}  // namespace

Seconds debounce_for(Seconds cost) {
  // A cancelled run costs little, so the pause is only a small part of one.
  return std::clamp(cost / 10, Seconds(0.03), Seconds(0.5));
}

LiveTarget::LiveTarget(EditorState& editor, std::string key)
    : editor_(editor), key_(std::move(key)), pause_(editor.loop), replace_(editor.loop) {}

void LiveTarget::set_request(CaptureRequest request) {
  if (request_ == request) return;
  request_ = std::move(request);
  outdate({});
}

void LiveTarget::source_changed(const std::string& path) {
  const bool is_watched = sources_.paths().contains(path);
  if (pause_.is_waiting()) {
    if (is_watched) outdate(debounce_for(cost_), buffers().contains(path), next_stages_);
    return;
  }
  const auto holds_it = [&](const auto& root) { return is_within(path, root); };
  const bool may_be_read = path.ends_with(".py") && !is_installed(path) &&
                           std::ranges::any_of(request_->target.roots, holds_it);
  if (sources_.has_changed(path, buffers()) || (is_watched && !capture_) ||
      (retry_on_edit_ && !is_watched && may_be_read)) {
    outdate(debounce_for(cost_), /*by_typing=*/buffers().contains(path));
  }
}

void LiveTarget::check_disk() {
  if (!capture_) return;
  disk_changed_ = true;
  const auto source_differs = [&](const std::string& path) {
    return sources_.has_changed(path, buffers());
  };
  const auto data_differs = [&](const Input* input) {
    return input->kind != Input::Kind::kSource && !is_current(*input);
  };
  const bool data_changed = std::ranges::any_of(capture_->inputs(), data_differs);
  if (data_changed && editor_.callbacks.on_data_changed) editor_.callbacks.on_data_changed(key_);
  if (data_changed || std::ranges::any_of(sources_.paths(), source_differs)) {
    outdate(debounce_for(cost_));
  }
}

void LiveTarget::recapture() {
  next_reads_cache_ = false;
  outdate({});
}

void LiveTarget::extend(const std::function<void(Stages&)>& change, std::optional<Job> again) {
  if (!capture_) {
    if (!pause_.is_waiting()) outdate({});
    return change(next_stages_);
  }
  Stages stages = capture_->stages();
  change(stages);
  set_busy(true);
  if (again) capture_->forget(*again);
  capture_->proceed(std::move(stages));
}

void LiveTarget::cancel() {
  pause_.cancel();
  if (replace_.is_waiting()) capture_.reset();
  replace_.cancel();
  if (capture_ && capture_->is_running()) {
    // What was only asked for is given up. If that leaves the rest whole, it stays current.
    capture_->give_up();
    if (capture_->capture().finished) {
      publish();
    } else {
      capture_.reset();
    }
  }
  set_busy(false);
}

void LiveTarget::outdate(Seconds delay, bool by_typing, std::optional<Stages> stages) {
  // A snapshot learns of the editor's buffers, and of no other change.
  if (!by_typing) snapshot_.clear();
  if (!snapshot_.empty()) delay = std::min(delay, kPauseBeforePreview);
  capture_.reset();
  replace_.cancel();
  next_stages_ = std::move(stages).value_or(request_->stages);
  set_busy(true);
  pause_.start(delay, [this] { start(); });
}

void LiveTarget::start() {
  generation_ = ++editor_.generation;
  versions_ = editor_.versions;
  if (!request_->target.script.empty()) expected_.insert(request_->target.script.string());
  sources_ = WatchedSources(expected_, buffers());
  retry_on_edit_ = disk_changed_ = false;
  const auto on_progress = [this](const Progress& progress) {
    if (editor_.callbacks.on_progress) editor_.callbacks.on_progress(key_, progress);
  };
  const bool resume = !snapshot_.empty();
  if (!resume && !request_->sources) snapshot_ = std::to_string(generation_);
  capture_ = std::make_unique<StagedCapture>(
      editor_.launcher, editor_.cache, *request_, buffers(),
      StagedCapture::Options{.read_cache = std::exchange(next_reads_cache_, true),
                             .publish_marks = true,
                             .snapshot = snapshot_,
                             .resume = resume},
      StagedCapture::Events{[this] { publish(); }, on_progress});
  capture_->proceed(next_stages_);
}

void LiveTarget::publish() {
  if (replace_.is_waiting()) return;
  CaptureUpdate update{key_, capture_->capture(), generation_, versions_};
  const Capture& capture = update.capture;
  cost_ = capture_->cost().value_or(cost_);
  retry_on_edit_ = !capture.failures.empty();

  // A file that turns out to be read may have been edited meanwhile.
  const auto has_changed = [&](const std::string& path) {
    return sources_.has_changed(path, buffers());
  };
  bool outdated = std::ranges::any_of(sources_.learn(capture), has_changed);
  const auto is_unsure = [](const Input* input) {
    return input->kind != Input::Kind::kSource && input->stamp == Input::kUnsure;
  };
  outdated = outdated || (disk_changed_ && std::ranges::any_of(capture_->inputs(), is_unsure));
  // A run that stops early has not read all that the mended script will.
  const auto reached_its_end = [](const auto& rank) {
    return rank.second->ending == Trace::Ending::kFinished;
  };
  if (capture.finished && !capture.ranks.empty() &&
      std::ranges::all_of(capture.ranks, reached_its_end)) {
    expected_.clear();
  }
  for (const auto& [path, file] : files_of(capture)) expected_.insert(path);
  if (outdated) {
    // The capture is further up this stack, so it is replaced from the loop.
    return replace_.start({}, [this] { outdate(debounce_for(cost_)); });
  }

  for (const Input* input : capture_->inputs()) {
    const bool is_watched = !is_installed(input->path) || input->kind == Input::Kind::kListing;
    if (input->kind != Input::Kind::kSource && is_watched) {
      update.files.push_back(input->path);
    }
  }
  const bool finished = capture.finished;
  if (editor_.callbacks.on_update) editor_.callbacks.on_update(std::move(update));
  if (finished) set_busy(false);
}

const Buffers& LiveTarget::buffers() const {
  return request_->sources ? *request_->sources : editor_.buffers;
}

void LiveTarget::set_busy(bool busy) {
  if (std::exchange(busy_, busy) != busy && editor_.callbacks.on_busy) {
    editor_.callbacks.on_busy(key_, busy);
  }
}

}  // namespace shardlens
