#include "server/analysis/validation/summary.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include <fmt/format.h>

#include "server/analysis/rule.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using Verdict = ValidationSummary::Verdict;

const Fact* first_of(const Trace& trace, std::string_view kind) {
  const auto found = std::ranges::find(trace.facts, kind, &Fact::kind);
  return found == trace.facts.end() ? nullptr : &*found;
}

std::string counted(double count, std::string_view noun) {
  return fmt::format("{:.0f} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string at_line(const Trace& trace, const Fact& fact) {
  const Location location = trace.location_of_frame(fact.frame);
  if (location.file.empty()) return "";
  return fmt::format(" at {}:{}", std::filesystem::path(location.file).filename().string(),
                     location.range.begin.line);
}

std::string describe_execution(const Fact& fact) {
  return fmt::format("executed {} of {} on {} ({}, {}{}), at most {} on a rank",
                     counted(fact.number("operations"), "op"), fact.text("graph"),
                     counted(fact.number("ranks"), "rank"), fact.text("backend"),
                     fact.text("device"), fact.flag("cuda_graph") ? ", as a CUDA graph" : "",
                     spell_bytes(static_cast<std::int64_t>(fact.number("peak_bytes"))));
}

std::string describe_comparison(const Fact& fact) {
  const std::string oracle = fact.text("oracle");
  const double values = fact.number("values");
  std::string what;
  if (oracle == "replicas") {
    what = fmt::format("{} declared replicated, equal on all ranks", counted(values, "value"));
  } else if (oracle == "operations") {
    what = fmt::format("{} on DTensors, equal to the same on full tensors", counted(values, "op"));
  } else if (oracle == "cuda_graph") {
    what =
        fmt::format("{} of the replay, equal to the first execution's", counted(values, "value"));
  } else if (fact.number("updates") > 0) {
    what = fmt::format("{}, {} and {} of {}, equal to those of {} with the whole batch",
                       counted(values, "result"), counted(fact.number("gradients"), "gradient"),
                       counted(fact.number("updates"), "update"), fact.text("subject"),
                       spell_reference(fact));
  } else {
    what = fmt::format("{} and {} of {}, equal to those of {}", counted(values, "result"),
                       counted(fact.number("gradients"), "gradient"), fact.text("subject"),
                       spell_reference(fact));
  }
  if (fact.number("error") == 0) return fmt::format("{}: {}; no error", oracle, what);
  return fmt::format("{}: {}; largest relative error {:.1e}", oracle, what, fact.number("error"));
}

/// Why no verdict was reached; empty if the run went to its end.
std::string obstacle_of(const Trace& trace) {
  if (const Fact* fact = first_of(trace, "exception")) {
    const std::string message = fact->text("message");
    return fmt::format("rank {:.0f} raises {}{}: {}", fact->number("rank"), fact->text("type"),
                       at_line(trace, *fact), message.substr(0, message.find('\n')));
  }
  if (const Fact* fact = first_of(trace, "mismatch")) {
    return "the ranks disagree on their collectives: " + fact->text("message");
  }
  if (const Fact* fact = first_of(trace, "limit")) return fact->text("message");
  for (const Fact& fact : trace.facts) {
    if (fact.kind == "degraded" && fact.flag("essential")) return fact.text("message");
  }
  return trace.ending == Trace::Ending::kFinished ? "" : "the run was cut short";
}

void add_oracle(ValidationSummary& summary, const std::string& oracle) {
  if (std::ranges::count(summary.oracles, oracle) == 0) summary.oracles.push_back(oracle);
}

}  // namespace

std::string spell_reference(const Fact& fact) {
  const std::string reference = fact.text("reference");
  if (reference == "module") return "the unsharded module";
  if (reference == "eager") return "eager PyTorch";
  if (reference == "script") return "the script on one rank";
  if (reference == "script_module") return "the module as the script builds it on one rank";
  return "the target's reference";
}

std::string_view spell(Verdict verdict) {
  constexpr std::array<std::string_view, 4> kNames = {"passed", "partial", "failed",
                                                      "not_validated"};
  return kNames.at(static_cast<std::size_t>(verdict));
}

ValidationSummary summarize_validation(const Trace& validation,
                                       std::span<const Diagnostic> findings) {
  ValidationSummary summary;
  double largest_error = 0;
  int gaps = 0;
  for (const Fact& fact : validation.facts) {
    if (fact.kind == "execution") {
      summary.lines.push_back(describe_execution(fact));
    } else if (fact.kind == "compared") {
      add_oracle(summary, fact.text("oracle"));
      largest_error = std::max(largest_error, fact.number("error"));
      summary.lines.push_back(describe_comparison(fact));
    } else if (fact.kind == "divergence") {
      add_oracle(summary, fact.text("oracle"));
    } else if (fact.kind == "not_validated") {
      gaps += fact.flag("covered") ? 0 : 1;
      summary.lines.push_back(fmt::format("not validated: {}{}: {}", fact.text("subject"),
                                          at_line(validation, fact), fact.text("reason")));
    } else if (fact.kind == "dropout") {
      summary.lines.push_back(fmt::format("dropout ({}) was on only for the comparison `replicas`",
                                          counted(fact.number("calls"), "call")));
    }
  }

  for (const std::string_view kind : {"exception", "mismatch"}) {
    if (const Fact* failure = first_of(validation, kind)) {
      summary.script_failed = true;
      summary.location = validation.location_of_frame(failure->frame);
    }
  }
  const std::string obstacle = obstacle_of(validation);
  const auto fault = std::ranges::find_if(findings, [](const Diagnostic& finding) {
    const Rule* rule = find_rule(finding.rule);
    return rule != nullptr && rule->is_silent_fault && finding.severity != Severity::kNote;
  });
  if (const Fact* divergence = first_of(validation, "divergence")) {
    summary.verdict = Verdict::kFailed;
    summary.headline =
        "validation failed: the first value diverges" + at_line(validation, *divergence);
  } else if (fault != findings.end() && obstacle.empty()) {
    summary.verdict = Verdict::kFailed;
    summary.headline = "validation failed: " + fault->message;
  } else if (!obstacle.empty() || summary.oracles.empty()) {
    summary.headline =
        "not validated: " + (obstacle.empty() ? "nothing could be compared" : obstacle);
  } else if (gaps > 0 || std::ranges::count(summary.oracles, "unsharded") == 0) {
    summary.verdict = Verdict::kPartial;
    summary.headline = "validated in part: no divergence in what could be compared";
  } else {
    summary.verdict = Verdict::kPassed;
    summary.headline =
        fmt::format("validation passed: the largest relative error is {:.1e}", largest_error);
  }
  return summary;
}

}  // namespace shardlens
