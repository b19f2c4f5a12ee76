#include <utility>

#include <fmt/format.h>

#include "server/analysis/failures.h"
#include "server/analysis/lost_features.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

Diagnostic of_artefact(const Failure& failure) {
  const bool made_up = failure.fact->flag("after_made_up");
  Diagnostic diagnostic = failure.diagnose(fmt::format("the simulated run ended with {}: {}",
                                                       failure.fact->text("type"),
                                                       first_line(failure.fact->text("message"))));
  diagnostic.severity = Severity::kNote;
  diagnostic.label = "a real run may get past this";
  diagnostic.notes.emplace_back(
      made_up ? "the script had read numbers that the simulation makes up: those of large tensors "
                "and of ranks that do not run"
              : "a loop had been left early, so what its later iterations do is missing");
  note_library_frame(diagnostic, *failure.fact);
  diagnostic.help.emplace_back(
      made_up ? "skip this check with the target's `args` or `env`, or run it on real numbers with "
                "`shardlens validate`"
              : "shorten the loop with the target's `args`, and set `steps` to its length");
  return diagnostic;
}

Diagnostic of_lost_feature(const LostFeature& lost) {
  return {.severity = Severity::kNote,
          .message = lost.message,
          .notes = {lost.loss, lost.essential ? "so findings may be wrong or missing"
                                              : "the rest is simulated as usual"},
          .help = {kHelpWithLostFeature}};
}

void find_simulation_limit(const Evidence& evidence, Findings& findings) {
  for (const LostFeature& lost : lost_features(evidence.capture())) {
    findings.push_back(of_lost_feature(lost));
  }
  for (const Trace* trace : evidence.ranks()) {
    for (const Fact& fact : trace->facts) {
      if (fact.kind != "limit") {
        continue;
      }
      Diagnostic diagnostic{.severity = Severity::kNote,
                            .message = first_line(fact.text("message")),
                            .location = trace->location_of_frame(fact.frame),
                            .label = "the simulation ends here"};
      if (const std::string words = last_words(evidence.capture());
          trace->rank == 0 && !words.empty()) {
        diagnostic.notes.push_back("it stopped" + words);
      }
      note_library_frame(diagnostic, fact);
      if (!fact.text("help").empty()) {
        diagnostic.help.push_back(fact.text("help"));
      }
      relate_callers(diagnostic, *trace, fact.frame);
      findings.push_back(std::move(diagnostic));
    }
  }
  for (const Failure& failure : evidence.failures()) {
    if (failure.kind == Failure::Kind::kArtefact) {
      findings.push_back(of_artefact(failure));
    }
  }
}

}  // namespace

const Rule kSimulationLimit{
    .name = "simulation-limit",
    .severity = Severity::kNote,
    .summary = "the simulation could not go on; the run is not complete",
    .explanation = R"(This is no fault of the script. The simulation has no GPU and no network,
large tensors and mirrored ranks hold made-up numbers, and training loops are left early.
When one of these stops the script, or may have caused its exception, what came before is
still analysed and `shardlens check` exits with status 2. This note cannot be suppressed or
turned off.)",
    .bad = R"py(
total = torch.ones(1000, 1000).sum()
assert total.item() == 1e6
)py",
    .good = R"py(
total = torch.ones(1000, 1000).sum()
print(total.item())
)py",
    .check = find_simulation_limit,
};

}  // namespace shardlens::rules
