#include "server/lsp/active_target.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

namespace shardlens::lsp {
namespace {

/// Freeing a large trace takes longer than a request may.
template <typename Heavy>
void free_in_background(Loops& loops, Heavy heavy) {
  loops.background.post([heavy = std::move(heavy)] {});
}

}  // namespace

ActiveTarget::ActiveTarget(std::string key, Services services)
    : key_(std::move(key)),
      services_(std::move(services)),
      viewing_(services_.loops),
      judging_(services_.loops) {}

ActiveTarget::~ActiveTarget() { services_.captures.remove_target(key_); }

void ActiveTarget::configure(ConfiguredTarget configured, std::filesystem::path python) {
  const bool other_run = configured.target != configured_.target || python != python_;
  const bool other_settings = configured.settings != configured_.settings;
  configured_ = std::move(configured);
  python_ = std::move(python);
  if (other_run) {
    if (rank_ >= target().world_size) turn_to(0);
    outdate_results();
    on_busy(true);
    services_.captures.set_target(key_, {.target = target(), .python = python_});
  } else if (other_settings && (newest_verdict_ || !judging_.idle())) {
    viewed_trace_.reset();
    prepare_view();
    prepare_verdict();
  }
}

void ActiveTarget::turn_to(int rank) {
  if (std::exchange(rank_, rank) == rank) return;
  free_in_background(services_.loops, std::exchange(views_, {}));
  viewed_trace_.reset();
  ++revision_;
}

void ActiveTarget::select_rank(int rank) {
  turn_to(rank);
  need_rank(rank);
  prepare_view();
  services_.on_change();
}

void ActiveTarget::need_rank(int rank) {
  const bool missing =
      capture_.finished && !capture_.ranks.empty() && !capture_.ranks.contains(rank);
  if (busy_ || !missing || !syntax_error_.empty() || !asked_ranks_.insert(rank).second) return;
  on_busy(true);
  services_.captures.request_rank(key_, rank);
}

void ActiveTarget::recapture() {
  on_busy(true);
  services_.captures.recapture(key_);
}

void ActiveTarget::request_export(const ExportStage& stage) {
  on_busy(true);
  services_.captures.request_export(key_, stage);
}

void ActiveTarget::request_validation(const ValidateStage& stage) {
  on_busy(true);
  validating_ = true;
  services_.captures.request_validation(key_, stage);
}

void ActiveTarget::cancel() { services_.captures.cancel(key_); }

void ActiveTarget::on_update(CaptureUpdate update) {
  if (update.generation == set_aside_generation_) return;
  if (update.capture.finished) data_files_.clear();
  data_files_.insert(update.files.begin(), update.files.end());
  syntax_error_ = half_typed_code_in(update.capture);
  if (!syntax_error_.empty()) {
    set_aside_generation_ = update.generation;
    views_.drop_partial();
    ++revision_;
    return;
  }
  if (update.generation != generation_) {
    validating_ = false;
    asked_ranks_.clear();
  }
  generation_ = update.generation;
  first_current_generation_ = std::max(first_current_generation_, generation_);
  free_in_background(services_.loops, std::exchange(capture_, std::move(update.capture)));
  prepare_view();
  prepare_verdict();
}

void ActiveTarget::on_busy(bool busy) {
  if (busy == busy_) return;
  busy_ = busy;
  progress_ = {};
  if (!busy) {
    validating_ = false;
    need_rank(rank_);
  }
  services_.on_change();
}

void ActiveTarget::outdate_results() { first_current_generation_ = generation_ + 1; }

std::string ActiveTarget::half_typed_code_in(const Capture& capture) const {
  const auto first = capture.ranks.find(0);
  if (views_.ended() == nullptr || first == capture.ranks.end()) return {};
  // With only an earlier syntax error to keep, the new one says more.
  if (views_.fullest()->trace->ops.empty() && views_.fullest()->trace->sightings.empty()) return {};
  for (const Fact& fact : first->second->facts) {
    if (fact.kind != "exception") continue;
    const std::string type = fact.text("type");
    if (type != "SyntaxError" && type != "IndentationError" && type != "TabError") continue;
    const std::string file = first->second->location_of_frame(fact.frame).file;
    if (file.empty() || services_.sources.document(file) != nullptr) {
      return fmt::format("{}: {}", type, fact.text("message"));
    }
  }
  return {};
}

void ActiveTarget::prepare_view() {
  const auto found = capture_.ranks.find(rank_);
  if (found == capture_.ranks.end() || generation_ == set_aside_generation_) return;
  if (viewed_generation_ == generation_ && viewed_trace_.lock() == found->second) return;
  viewed_generation_ = generation_;
  viewed_trace_ = found->second;
  const auto views = views_.newest_first();
  viewing_.submit([this, trace = found->second, generation = generation_,
                   settings = configured_.settings,
                   earlier = views.empty() ? nullptr : views.front()] {
    return [this, view = std::make_shared<const TraceView>(trace, generation, settings,
                                                           earlier.get())]() mutable {
      if (view->provenance.generation != set_aside_generation_ && view->trace->rank == rank_) {
        auto replaced = views_.newest_first();
        views_.accept(std::move(view));
        free_in_background(services_.loops, std::move(replaced));
        ++revision_;
      }
      services_.on_change();
    };
  });
}

void ActiveTarget::prepare_verdict() {
  // What an earlier run left in libraries and files could raise a false alarm.
  const auto first = capture_.ranks.find(0);
  if (first != capture_.ranks.end() && first->second->has_fact("restarted")) return;
  Location home{.file = capture_.script.empty() ? target().script.string() : capture_.script};
  judging_.submit([this, capture = capture_, generation = generation_, home,
                   configured = configured_,
                   earlier = newest_verdict_ ? newest_verdict_->provenance : nullptr] {
    std::error_code error;
    const bool has_script = std::filesystem::is_regular_file(home.file, error);
    auto verdict = std::make_shared<const Verdict>(judge(capture, generation, configured.settings,
                                                         has_script ? home : configured.location,
                                                         earlier.get()));
    return [this, verdict] { accept(verdict); };
  });
}

void ActiveTarget::accept(std::shared_ptr<const Verdict> verdict) {
  findings_.accept(*verdict);
  if (verdict->finished) ++revision_;
  const bool had_finished_run =
      fullest_verdict_ && fullest_verdict_->ending == Trace::Ending::kFinished;
  if (verdict->ending == Trace::Ending::kFinished ||
      (verdict->ending != Trace::Ending::kNotYet && !had_finished_run)) {
    fullest_verdict_ = verdict;
    ++revision_;
  }
  newest_verdict_ = std::move(verdict);
  services_.on_change();
}

const RankMap& ActiveTarget::ranks() const {
  static const RankMap kUnknown;
  return newest_verdict_ ? newest_verdict_->ranks : kUnknown;
}

std::set<std::string> ActiveTarget::files() const {
  std::set<std::string> files;
  if (!target().script.empty()) files.insert(target().script);
  const auto add = [&](const Provenance& provenance) {
    for (const auto& [path, file] : provenance.files) files.insert(path);
  };
  for (const auto& view : views_.newest_first()) add(view->provenance);
  if (newest_verdict_) add(*newest_verdict_->provenance);
  return files;
}

bool ActiveTarget::runs(const std::string& path) const {
  return path == target().script ||
         (newest_verdict_ && newest_verdict_->provenance->file(path) != nullptr) ||
         std::ranges::any_of(views_.newest_first(), [&](const auto& view) {
           return view->provenance.file(path) != nullptr;
         });
}

bool ActiveTarget::is_outdated(const Provenance& provenance) const {
  if (provenance.generation < first_current_generation_) return true;
  const Sources& sources = services_.sources;
  // A closed file's bytes may be in another encoding than the text that ran. They are therefore
  // only compared while a change is being captured.
  const bool closed_files_count = busy_ || !syntax_error_.empty();
  return std::ranges::any_of(provenance.files, [&](const auto& entry) {
    const auto& [path, ran] = entry;
    const bool compared = sources.document(path) != nullptr ||
                          (closed_files_count && sources.has_changed_on_disk(path));
    return compared && sources.text(path)->differs_from(ran);
  });
}

bool ActiveTarget::is_outdated() const {
  return newest_verdict_ && is_outdated(*newest_verdict_->provenance);
}

}  // namespace shardlens::lsp
