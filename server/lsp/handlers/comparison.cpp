// The command `shardlens.compareWithCommit`.

#include <algorithm>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/features/rank_costs.h"
#include "server/lsp/routes.h"
#include "server/lsp/session.h"
#include "server/workspace/commit.h"

namespace shardlens::lsp {
namespace {

std::string name_of_changes() { return GeneratedDocuments::name_for("view", "changes.shardlens"); }

/// Captures a target once as the last commit has it, and compares each later capture with that.
class Comparison {
 public:
  Comparison(Session& session, const ActiveTarget& target, Reply reply)
      : session_(session),
        target_key_(target.key()),
        request_{.target = target.target(), .python = target.python(), .stages = {.dynamo = false}},
        settings_(target.settings()),
        reply_(std::move(reply)),
        work_(session.loops) {
    static int started = 0;
    key_ = fmt::format("commit {}", ++started);
    if (target.rank() != 0) request_.stages.ranks.push_back(target.rank());
    work_.submit([this, files = target.files(),
                  root = target.target().roots.front()]() -> std::function<void()> {
      // Also the files that have not changed: one may be saved while the commit runs.
      Buffers on_disk;
      for (const std::string& file : files) {
        if (auto text = source_text(file, {})) on_disk[file] = std::move(text);
      }
      try {
        Commit commit = read_commit(root, "HEAD");
        commit.sources.merge(on_disk);
        return [this, commit = std::move(commit)] { start(commit); };
      } catch (const SetupError& error) {
        return [this, failure = error.failure()] {
          if (session_.generated.text(name_of_changes()) != nullptr) {
            session_.listings.set(name_of_changes(), {{"# " + failure.message}});
          }
          reply_.fail(fmt::format("{}: {}", failure.message, failure.help));
        };
      }
    });
  }
  Comparison(const Comparison&) = delete;
  Comparison& operator=(const Comparison&) = delete;
  ~Comparison() { stop_capture(); }

  void draw() {
    if (!commit_) return;
    const ActiveTarget* target = session_.targets.active_current();
    if (target == nullptr || target->key() != target_key_ || target->target() != request_.target) {
      return session_.listings.set(name_of_changes(),
                                   {{"# the target has changed: compare again"}});
    }
    const TraceView* view = target->views().ended();
    const bool stale = view != nullptr && target->is_outdated(view->provenance);
    Listing lines = {{fmt::format("# {}, rank {}, against the commit {}{}", request_.target.name,
                                  target->rank(), commit_->title, stale ? " (stale)" : "")}};
    if (!commit_->caveat.empty()) lines.push_back({"# " + commit_->caveat});
    lines.emplace_back();
    std::ranges::move(changes(*target, view), std::back_inserter(lines));
    session_.listings.set(name_of_changes(), std::move(lines),
                          view != nullptr ? view->provenance : Provenance{});
  }

 private:
  void start(const Commit& commit) {
    if (reply_.answered()) return;
    commit_ = commit;
    request_.sources = commit.sources;
    session_.side_captures[key_] = [this](const Capture& capture) {
      if (capture.finished) measure(capture);
    };
    session_.captures->set_target(key_, request_);
    draw();
    session_.generated.show(name_of_changes(), nullptr);
    reply_.send({{"uri", session_.generated.uri_of(name_of_changes())}});
  }

  void measure(const Capture& capture) {
    work_.submit([this, capture, settings = settings_] {
      std::map<int, RunFigures> figures;
      for (const auto& [rank, trace] : capture.ranks) {
        figures[rank] = figures_of(*trace, measure_rank(*trace, settings));
      }
      return
          [this, figures, estimate = estimate_of(capture, settings), failures = capture.failures] {
            before_ = figures;
            estimate_before_ = estimate;
            if (!failures.empty()) failure_ = failures.front().message;
            stop_capture();
            session_.changed();
          };
    });
  }

  void stop_capture() {
    if (session_.side_captures.erase(key_) > 0) session_.captures->remove_target(key_);
  }

  [[nodiscard]] Listing changes(const ActiveTarget& target, const TraceView* now) const {
    const int rank = target.rank();
    if (!before_) return {{"capturing the commit..."}};
    if (!failure_.empty()) return {{"not compared: in the commit, " + failure_}};
    if (!before_->contains(rank))
      return {{"this rank of the commit is not recorded: compare again"}};
    if (now == nullptr) return {{"waiting for the capture..."}};
    Listing lines = list_changes(before_->at(rank), now->figures);
    const Verdict* verdict = target.newest_verdict();
    if (verdict != nullptr && verdict->provenance->generation == now->provenance.generation) {
      std::ranges::move(list_estimate_changes(estimate_before_.get(), verdict->estimate.get()),
                        std::back_inserter(lines));
    }
    return lines;
  }

  Session& session_;
  std::string target_key_;
  std::string key_;  ///< Of the commit's capture.
  CaptureRequest request_;
  Settings settings_;
  Reply reply_;
  std::optional<Commit> commit_;
  std::optional<std::map<int, RunFigures>> before_;
  std::shared_ptr<const Estimate> estimate_before_;
  std::string failure_;
  LatestJob work_;
};

Json adopt_changes(Session& session, const Json& params) {
  const std::string name = session.generated.name_of(params.at("uri"));
  if (name == name_of_changes() && session.generated.text(name) == nullptr) {
    session.listings.set(name, {{"# the server has restarted: compare again"}});
  }
  return nullptr;
}

}  // namespace

void add_comparison(Routes& routes) {
  const auto latest = std::make_shared<std::optional<Comparison>>();
  routes.commands.emplace("shardlens.compareWithCommit",
                          [latest](Session& session, const Json& /*argument*/, Reply& reply) {
                            const ActiveTarget& target = session.current_target();
                            latest->emplace(session, target, std::move(reply));
                          });
  routes.requests.emplace("workspace/textDocumentContent", adopt_changes);
  routes.publishers.emplace_back([latest](Session& /*session*/) {
    if (*latest) (*latest)->draw();
  });
}

}  // namespace shardlens::lsp
