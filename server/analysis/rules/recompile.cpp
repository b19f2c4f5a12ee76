#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

void find_recompile(const Evidence& evidence, Findings& findings) {
  if (!evidence.capture().dynamo) {
    return;
  }
  const Trace& trace = *evidence.capture().dynamo;
  for (const Fact& fact : trace.facts) {
    if (fact.kind != "recompile") {
      continue;
    }
    const std::vector<std::string> guards = fact.list("guards");
    Diagnostic diagnostic{
        .severity = Severity::kNote,
        .message = fmt::format("`{}` {} compiled again in a later step", fact.text("function"),
                               fact.flag("compiled") ? "is" : "would be"),
        .location = trace.location_of_frame(fact.frame),
        .help = {"pass changing numbers as tensors, and mark changing sizes with "
                 "`torch._dynamo.mark_dynamic`"}};
    if (!guards.empty()) {
      diagnostic.message += ": " + first_line(guards.front());
    }
    for (std::size_t index = 1; index < guards.size(); ++index) {
      diagnostic.notes.push_back("this guard failed too: " + first_line(guards[index]));
    }
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kRecompile{
    .name = "recompile",
    .severity = Severity::kNote,
    .summary = "with `steps` above 1, Dynamo compiles a function again",
    .explanation = R"(Compiled code is valid while its guards hold. A Python value or a shape that
changes from step to step costs a compilation each time, and at the recompile limit the function
falls back to Python. The note shows the guard that failed.)",
    .bad = R"py(
layer = nn.Linear(4, 4)
run = torch.compile(lambda x: layer(x).sum(), backend="eager", dynamic=False)
for step in range(2):
    run(torch.randn(2 + step, 4)).backward()
)py",
    .good = R"py(
layer = nn.Linear(4, 4)
run = torch.compile(lambda x: layer(x).sum(), backend="eager", dynamic=False)
for step in range(2):
    run(torch.randn(4, 4)).backward()
)py",
    .configuration = R"toml(
[[target]]
steps = 2
)toml",
    .check = find_recompile,
};

}  // namespace shardlens::rules
