#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "server/lsp/capture_service.h"
#include "server/lsp/findings.h"
#include "server/lsp/loops.h"
#include "server/lsp/sources.h"
#include "server/lsp/trace_views.h"
#include "server/workspace/configuration.h"

namespace shardlens::lsp {

/// A target that is kept captured, with its results. Use it on the main loop: it prepares each
/// update in the background, so that reading results never waits.
class ActiveTarget {
 public:
  struct Services {
    Loops& loops;
    CaptureService& captures;
    const Sources& sources;
    std::function<void()> on_change;
  };

  /// No other target ever has this `key`.
  ActiveTarget(std::string key, Services services);
  ~ActiveTarget();
  ActiveTarget(const ActiveTarget&) = delete;
  ActiveTarget& operator=(const ActiveTarget&) = delete;

  /// Starts to capture, or goes on with a changed configuration.
  void configure(ConfiguredTarget configured, std::filesystem::path python);
  void select_rank(int rank);
  /// Has `rank` recorded, if the capture has ended without it.
  void need_rank(int rank);
  void recapture();
  /// These two need an idle target, which is busy until the stage has ended.
  void request_export(const ExportStage& stage);
  void request_validation(const ValidateStage& stage);
  void cancel();

  void on_update(CaptureUpdate update);
  void on_progress(const Progress& progress) { progress_ = progress; }
  void on_busy(bool busy);
  /// The results so far are of other data or arguments than the next ones.
  void outdate_results();

  [[nodiscard]] const std::string& key() const { return key_; }
  [[nodiscard]] const Target& target() const { return configured_.target; }
  [[nodiscard]] const Settings& settings() const { return configured_.settings; }
  [[nodiscard]] const std::filesystem::path& python() const { return python_; }
  /// The chosen one. No view is ever of another.
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const RankMap& ranks() const;
  /// Nothing runs or waits, and all updates have been worked in.
  [[nodiscard]] bool idle() const { return !busy_ && viewing_.idle() && judging_.idle(); }
  /// Idle, and no edit is still on its way to start a capture.
  [[nodiscard]] bool settled() const {
    return idle() && (!syntax_error_.empty() || !is_outdated());
  }
  [[nodiscard]] bool is_validating() const { return validating_; }
  [[nodiscard]] const Progress& progress() const { return progress_; }

  /// The newest, but for those of half-typed code.
  [[nodiscard]] const Capture& capture() const { return capture_; }
  [[nodiscard]] std::uint64_t generation() const { return generation_; }
  /// Why the newest capture was set aside; empty when it was not.
  [[nodiscard]] const std::string& syntax_error() const { return syntax_error_; }
  [[nodiscard]] const TraceViews& views() const { return views_; }
  [[nodiscard]] const Findings& findings() const { return findings_; }
  /// Both are null before the first. The fullest is of a run that reached its end, if any did.
  [[nodiscard]] const Verdict* newest_verdict() const { return newest_verdict_.get(); }
  [[nodiscard]] const Verdict* fullest_verdict() const { return fullest_verdict_.get(); }
  /// Grows whenever views or verdicts change.
  [[nodiscard]] std::uint64_t revision() const { return revision_; }

  /// The Python files that its results come from, and its script.
  [[nodiscard]] std::set<std::string> files() const;
  [[nodiscard]] const std::set<std::string>& data_files() const { return data_files_; }
  [[nodiscard]] bool runs(const std::string& path) const;
  /// Whether a result is of other code, data or arguments than the present ones.
  [[nodiscard]] bool is_outdated(const Provenance& provenance) const;
  /// Likewise, for the newest results.
  [[nodiscard]] bool is_outdated() const;

 private:
  void turn_to(int rank);
  void prepare_view();
  void prepare_verdict();
  void accept(std::shared_ptr<const Verdict> verdict);
  [[nodiscard]] std::string half_typed_code_in(const Capture& capture) const;

  std::string key_;
  Services services_;
  ConfiguredTarget configured_;
  std::filesystem::path python_;
  int rank_ = 0;
  std::set<int> asked_ranks_;  ///< Of this generation.

  bool busy_ = false;
  bool validating_ = false;
  std::set<std::string> data_files_;
  Progress progress_;
  Capture capture_;
  std::uint64_t generation_ = 0;
  std::uint64_t first_current_generation_ = 0;
  std::optional<std::uint64_t> set_aside_generation_;
  std::string syntax_error_;

  std::weak_ptr<const Trace> viewed_trace_;
  std::uint64_t viewed_generation_ = 0;
  TraceViews views_;
  Findings findings_;
  std::shared_ptr<const Verdict> newest_verdict_;
  std::shared_ptr<const Verdict> fullest_verdict_;
  std::uint64_t revision_ = 0;
  LatestJob viewing_;
  LatestJob judging_;
};

}  // namespace shardlens::lsp
