#include "server/cli/compare/ranking.h"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/wording.h"
#include "server/cli/estimate/estimate_json.h"

namespace shardlens::cli {
namespace {

std::string with_place(std::string_view message, const Location& location, const Places& places) {
  return location.range.begin.line < 1
             ? first_line(message)
             : fmt::format("{} ({})", first_line(message), places.spell_line(location));
}

/// Why the script itself would not get through; empty if it would.
std::string own_failure(const TargetOutcome& target, const Places& places) {
  for (const Diagnostic& diagnostic : target.analysis.diagnostics) {
    const bool is_fatal =
        diagnostic.rule == "runtime-error" || diagnostic.rule == "collective-mismatch";
    if (is_fatal && diagnostic.severity == Severity::kError) {
      return with_place(diagnostic.message, diagnostic.location, places);
    }
  }
  // Another rule has explained the exception, or the configuration hides it.
  for (const auto& [rank, trace] : target.capture.ranks) {
    const auto raised = std::ranges::find(trace->facts, "exception", &Fact::kind);
    if (trace->ending != Trace::Ending::kRaised || raised == trace->facts.end()) continue;
    return with_place(fmt::format("{}: {}", raised->text("type"), raised->text("message")),
                      trace->location_of_frame(raised->frame), places);
  }
  return {};
}

}  // namespace

ComparedRun summarize_run(Combination values, const TargetOutcome& target) {
  const Outcome outcome{.targets = {target}};
  const Places places(outcome, std::filesystem::current_path());
  ComparedRun run{.values = std::move(values),
                  .world_size = target.configured.target.world_size,
                  .reason = own_failure(target, places)};
  const Estimate* result = target.analysis.estimate.get();
  const std::vector<CaptureFailure> failures = target.failures();
  if (!failures.empty() && (result == nullptr || !run.reason.empty())) {
    run.is_complete = false;
    run.reason = with_place(failures.front().message, failures.front().location, places);
  } else if (result == nullptr && run.reason.empty()) {
    run.reason = "the script ran no training step";
  }
  if (!run.reason.empty()) return run;

  const estimate::Reservation& reservation = result->reservation();
  run.figures = {.fits = reservation.fits,
                 .step_seconds = result->step_seconds,
                 .exposed_seconds = result->ranks.at(result->rank).exposed_seconds,
                 .mfu = result->mfu,
                 .samples_per_second = result->samples_per_second,
                 .tokens_per_second = result->tokens_per_second,
                 .reserved = reservation.reserved,
                 .available = result->hardware.device.memory - reservation.outside,
                 .unknown_operators = result->unknown_operators,
                 .caveats = result->caveats};
  run.estimate =
      estimate_json(target, places).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  if (!reservation.fits) {
    run.reason = with_place("does not fit: out of memory", result->out_of_memory, places);
  }
  return run;
}

SpeedUnit speed_unit(const std::vector<ComparedRun>& runs) {
  for (const SpeedUnit unit : {SpeedUnit::kTokens, SpeedUnit::kSamples}) {
    const auto has_it = [&](const ComparedRun& run) {
      return !run.figures || speed_of(run, unit) > 0;
    };
    if (std::ranges::all_of(runs, has_it)) return unit;
  }
  return SpeedUnit::kSteps;
}

std::string_view spell(SpeedUnit unit) {
  return unit == SpeedUnit::kTokens ? "tokens" : unit == SpeedUnit::kSamples ? "samples" : "steps";
}

double speed_of(const ComparedRun& run, SpeedUnit unit) {
  if (!run.figures || !(run.figures->step_seconds > 0)) return 0;
  if (unit == SpeedUnit::kSteps) return 1 / (run.figures->step_seconds * run.world_size);
  return unit == SpeedUnit::kTokens ? run.figures->tokens_per_second
                                    : run.figures->samples_per_second;
}

std::vector<std::size_t> best_first(const std::vector<ComparedRun>& runs) {
  const SpeedUnit unit = speed_unit(runs);
  std::vector<std::size_t> order(runs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t index) {
    const ComparedRun& run = runs[index];
    if (run.fits()) return std::pair(0, -speed_of(run, unit));
    return run.figures ? std::pair(1, static_cast<double>(run.figures->reserved))
                       : std::pair(2, 0.0);
  });
  return order;
}

std::string spell_combination(const Combination& values, int world_size) {
  std::string text;
  for (const auto& [name, value] : values) text += fmt::format("{}={} ", name, value);
  return fmt::format("{}on {}", text, count_of(world_size, "rank"));
}

}  // namespace shardlens::cli
