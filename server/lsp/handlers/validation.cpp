// The command `shardlens.validate`.

#include <memory>
#include <optional>
#include <ranges>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "server/analysis/validation/summary.h"
#include "server/lsp/routes.h"
#include "server/lsp/session.h"
#include "server/lsp/work_progress.h"

namespace shardlens::lsp {
namespace {

/// One validation, from the command to its answer. It starts once the target is idle.
class Validation {
 public:
  Validation(Session& session, const ActiveTarget& target, ValidateStage stage, const Json& token,
             Reply reply)
      : session_(session),
        key_(target.key()),
        name_(session.targets.current()->name),
        stage_(std::move(stage)),
        reply_(std::move(reply)) {
    if (!token.is_null() || session.client.progress) {
      static int started = 0;
      const Json own_token = fmt::format("shardlens/validate/{}", ++started);
      progress_.emplace(session.connection, token.is_null() ? own_token : token,
                        WorkProgress::Options{.title = fmt::format("Validating {}", name_),
                                              .cancellable = true,
                                              .create = token.is_null()});
    }
    reply_.on_cancel([this] { stop(); });
  }

  void advance() {
    if (is_over()) return;
    ActiveTarget* target = session_.targets.with_key(key_);
    if (target == nullptr) return fail("the target is no longer captured");
    if (!generation_) {
      if (!target->settled()) return report("waiting for the capture", 0);
      if (!target->syntax_error().empty()) return fail(target->syntax_error());
      generation_ = target->generation();
      earlier_ = target->capture().validation;
      return target->request_validation(stage_);
    }
    if (target->generation() != generation_ || target->is_outdated()) {
      return fail("the code changed, so the validation was stopped");
    }
    const Capture& capture = target->capture();
    const Trace* trace = capture.validation != earlier_ ? capture.validation.get() : nullptr;
    if (target->idle()) return finish(*target, trace);
    report_progress(trace);
  }

  void cancel_by(const Json& token) {
    if (progress_ && progress_->has_token(token)) reply_.cancel();
  }

  [[nodiscard]] bool is_over() const { return reply_.answered(); }

 private:
  void stop() {
    ActiveTarget* target = session_.targets.with_key(key_);
    if (target != nullptr && target->is_validating()) target->cancel();
    progress_.reset();
    session_.changed();
  }

  void report(const std::string& message, double fraction) {
    if (progress_) progress_->report(message, static_cast<int>(100 * fraction));
  }

  void report_progress(const Trace* trace) {
    if (trace == nullptr) return report("starting", 0);
    for (const Fact& fact : std::views::reverse(trace->facts)) {
      if (fact.kind == "progress") return report(fact.text("message"), fact.number("fraction"));
    }
  }

  void fail(const std::string& message) {
    progress_.reset();
    reply_.fail(message);
  }

  void finish(const ActiveTarget& target, const Trace* trace) {
    const Capture& capture = target.capture();
    if (trace == nullptr || trace->ending == Trace::Ending::kNotYet) {
      return fail(capture.failures.empty() ? "the validation did not run to its end"
                                           : message_of(capture.failures.back()));
    }
    const Verdict* verdict = target.newest_verdict();
    const ValidationSummary summary = verdict != nullptr
                                          ? summarize_validation(*trace, verdict->diagnostics)
                                          : summarize_validation(*trace);
    const bool passed = summary.verdict == ValidationSummary::Verdict::kPassed;
    session_.connection.log(MessageType::kInfo, fmt::format("{}: {}\n{}", name_, summary.headline,
                                                            fmt::join(summary.lines, "\n")));
    if (!session_.client.extensions) {
      session_.connection.show(passed ? MessageType::kInfo : MessageType::kWarning,
                               fmt::format("shardlens: {}: {}", name_, summary.headline));
    }
    progress_.reset();
    reply_.send({{"target", name_}, {"passed", passed}, {"summary", summary.headline}});
  }

  Session& session_;
  std::string key_;
  std::string name_;
  ValidateStage stage_;
  Reply reply_;
  std::optional<WorkProgress> progress_;
  std::optional<std::uint64_t> generation_;  ///< Set when it starts.
  std::shared_ptr<const Trace> earlier_;
};

ValidateStage stage_in(const Json& argument) {
  const std::string backend = choice_in(argument, "backend", {"lockstep", "gloo", "nccl"});
  std::string device = choice_in(argument, "device", {"cpu", "cuda"});
  if (device.empty()) device = backend == "nccl" ? "cuda" : "cpu";
  return {{{"backend", backend.empty() ? "lockstep" : backend}, {"device", device}}};
}

}  // namespace

void add_validation(Routes& routes) {
  const auto running = std::make_shared<std::optional<Validation>>();
  routes.commands.emplace(
      "shardlens.validate", [running](Session& session, const Json& argument, Reply& reply) {
        if (*running && !(*running)->is_over()) {
          throw RpcError(RpcCode::kRequestFailed, "a validation is already running");
        }
        const ActiveTarget& target = session.current_target();
        ValidateStage stage = stage_in(argument);
        running->emplace(session, target, std::move(stage), argument.at("workDoneToken"),
                         std::move(reply));
        session.changed();
      });
  routes.notifications.emplace("window/workDoneProgress/cancel",
                               [running](Session& /*session*/, const Json& params) {
                                 if (*running) (*running)->cancel_by(params.at("token"));
                               });
  routes.publishers.emplace_back([running](Session& /*session*/) {
    if (!*running) return;
    (*running)->advance();
    if ((*running)->is_over()) running->reset();
  });
}

}  // namespace shardlens::lsp
