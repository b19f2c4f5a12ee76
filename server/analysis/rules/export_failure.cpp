#include <string>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

void find_export_failure(const Evidence& evidence, Findings& findings) {
  if (!evidence.capture().exported) {
    return;
  }
  const Trace& trace = *evidence.capture().exported;
  for (const Fact& fact : trace.facts) {
    if (fact.kind != "export_failure") {
      continue;
    }
    const std::string path = fact.text("path");
    Diagnostic diagnostic{
        .severity = Severity::kNote,
        .message = fmt::format("the joint graph cannot be exported{}: {}",
                               path.empty() ? "" : fmt::format(" by path `{}`", path),
                               first_line(fact.text("message"))),
        .location = trace.location_of_frame(fact.frame)};
    if (!fact.text("help").empty()) {
      diagnostic.help.push_back(fact.text("help"));
    }
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kExportFailure{
    .name = "export-failure",
    .severity = Severity::kNote,
    .summary = "a way to export the joint graph failed, or gave no backward",
    .explanation = R"(`shardlens graph` and `shardlens check --export` try PyTorch's export paths in
turn. Each one that fails gets a note with its reason: FSDP2 modules and data-dependent branches
are the usual ones. The recorded graph exists in any case.)",
    .check = find_export_failure,
};

}  // namespace shardlens::rules
