#include "server/analysis/validation/rule_findings.h"

#include <utility>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rule.h"
#include "server/analysis/rules/rules.h"

namespace shardlens::validation {

std::vector<Diagnostic> find_silent_faults(const Capture& recorded) {
  const Settings settings;
  const Evidence evidence(recorded, settings);
  Findings all;
  for (const Rule* rule : all_rules()) {
    Findings findings;
    if (rule->is_silent_fault) rule->check(evidence, findings);
    for (Diagnostic& finding : findings) {
      finding.rule = rule->name;
      // Other rules give a note where they cannot be sure.
      if (finding.severity != Severity::kNote || rule->severity == Severity::kNote)
        all.push_back(std::move(finding));
    }
  }
  return all;
}

void add_unreached_code(Report& report, const Capture& recorded) {
  const Settings settings;
  Findings branches;
  rules::kNotReached.check(Evidence(recorded, settings), branches);
  if (branches.empty()) return;
  const std::string subject =
      branches.size() == 1 ? "the branch" : fmt::format("{} branches, the first", branches.size());
  report.add("not_validated",
             {{"subject", subject},
              {"reason", std::string("only later `steps` would run that code")},
              {"covered", true}},
             *recorded.ranks.at(0), branches.front().location);
}

void add_finding(Report& report, const std::string& kind, const Diagnostic& finding,
                 const Trace& source) {
  std::vector<std::string> ranks;
  for (const int number : finding.ranks) ranks.push_back(std::to_string(number));
  report.add(kind,
             {{"rule", finding.rule},
              {"severity", std::string(spell(finding.severity))},
              {"message", finding.message},
              {"label", finding.label},
              {"notes", finding.notes},
              {"help", finding.help},
              {"ranks", ranks}},
             source, finding.location);
  for (const auto& [location, message] : finding.related) {
    report.add(kind + "_related", {{"message", message}}, source, location);
  }
}

std::vector<Diagnostic> findings_in(const Trace& validation, const std::string& kind) {
  const std::string related = kind + "_related";
  std::vector<Diagnostic> found;
  for (const Fact& fact : validation.facts) {
    const Location location = validation.location_of_frame(fact.frame);
    if (fact.kind == kind) {
      Diagnostic& finding = found.emplace_back(Diagnostic{.rule = fact.text("rule"),
                                                          .message = fact.text("message"),
                                                          .location = location,
                                                          .label = fact.text("label"),
                                                          .notes = fact.list("notes"),
                                                          .help = fact.list("help")});
      for (const Severity severity : {Severity::kError, Severity::kWarning, Severity::kNote}) {
        if (fact.text("severity") == spell(severity)) finding.severity = severity;
      }
      for (const std::string& rank : fact.list("ranks")) finding.ranks.push_back(std::stoi(rank));
    } else if (fact.kind == related && !found.empty()) {
      found.back().related.push_back({location, fact.text("message")});
    }
  }
  return found;
}

}  // namespace shardlens::validation
