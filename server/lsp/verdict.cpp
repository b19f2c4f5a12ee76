#include "server/lsp/verdict.h"

#include <utility>

#include <fmt/format.h>

namespace shardlens::lsp {
namespace {

std::vector<const Trace*> traces_of(const Capture& capture) {
  std::vector<const Trace*> traces;
  for (const auto& [rank, trace] : capture.ranks) traces.push_back(trace.get());
  traces.insert(traces.end(),
                {capture.dynamo.get(), capture.exported.get(), capture.validation.get()});
  std::erase(traces, nullptr);
  return traces;
}

std::string trouble_of(const Capture& capture) {
  if (!capture.failures.empty()) return capture.failures.front().message;
  for (const auto& [rank, trace] : capture.ranks) {
    for (const Fact& fact : trace->facts) {
      if (trace->ending == Trace::Ending::kRaised && fact.kind == "exception") {
        const std::string message = fact.text("message");
        return fmt::format("{}: {}", fact.text("type"), message.substr(0, message.find('\n')));
      }
      if (trace->ending == Trace::Ending::kStopped && fact.kind == "limit") {
        return fact.text("message");
      }
    }
  }
  return {};
}

}  // namespace

Verdict judge(const Capture& capture, std::uint64_t generation, const Settings& settings,
              const Location& home, const Provenance* earlier) {
  Analysis analysis = analyze(capture, settings);
  Verdict verdict{
      .diagnostics = analysis.diagnostics,
      .variations = std::move(analysis.variations),
      .estimate = analysis.estimate,
      .ranks = map_ranks(capture),
      .trouble = trouble_of(capture),
      .dynamo_ended = capture.dynamo && capture.dynamo->ending != Trace::Ending::kNotYet,
      .finished = capture.finished,
  };
  for (const CaptureFailure& failure : capture.failures) {
    verdict.diagnostics.push_back(diagnostic_of(failure));
  }

  auto provenance = std::make_shared<Provenance>(Provenance{.generation = generation});
  for (const Trace* trace : traces_of(capture)) provenance->add(*trace, earlier);
  verdict.provenance = std::move(provenance);
  for (Diagnostic& diagnostic : verdict.diagnostics) {
    if (diagnostic.location.file.empty()) diagnostic.location = home;
  }

  for (const auto& [rank, trace] : capture.ranks) {
    if (trace->ending == Trace::Ending::kNotYet) continue;
    verdict.ended_ranks.insert(rank);
    if (rank == 0) verdict.ending = trace->ending;
  }
  return verdict;
}

Diagnostic diagnostic_of(const CaptureFailure& failure) {
  Diagnostic diagnostic{.rule = std::string(kCaptureFailure),
                        .severity = Severity::kError,
                        .message = failure.message,
                        .location = failure.location};
  if (!failure.help.empty()) diagnostic.help.push_back(failure.help);
  return diagnostic;
}

}  // namespace shardlens::lsp
