#include <map>
#include <set>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/sources.h"

namespace shardlens::rules {
namespace {

void find_not_reached(const Evidence& evidence, Findings& findings) {
  if (!evidence.all_ranks_ended()) {
    return;
  }
  std::map<Location, std::set<int>> unreached;
  for (const Trace* trace : evidence.ranks()) {
    for (const Fact& fact : trace->facts) {
      if (fact.kind == "unreached") {
        unreached[trace->location_of_frame(fact.frame)].insert(trace->rank);
      }
    }
  }
  for (const auto& [block, ranks] : unreached) {
    const syntax::Document* document = evidence.sources().document(block.file);
    if (ranks.size() < evidence.ranks().size() || document == nullptr) {
      continue;
    }
    const int first = block.range.begin.line;
    const int last = block.range.end.line;
    const Point end = first == last ? block.range.end
                                    : Point{first, static_cast<int>(document->line(first).size())};
    findings.push_back(
        {.severity = Severity::kNote,
         .message =
             (first == last ? "this line was not checked: it"
                            : fmt::format("lines {} to {} were not checked: they", first, last)) +
             " did not run before the loop was left",
         .location = {block.file, {block.range.begin, end}},
         .help = {"make the first step take this branch with the target's `args`, or raise its "
                  "`steps`"}});
  }
}

}  // namespace

const Rule kNotReached{
    .name = "not-reached",
    .severity = Severity::kNote,
    .summary = "code in a training loop that the simulated steps never ran",
    .explanation = R"(The simulation leaves a training loop after `steps` steps, one by default. A
branch that only later steps take, such as a periodic checkpoint or evaluation, is then not
checked.)",
    .bad = R"py(
layer = nn.Linear(4, 4)
for step in range(100):
    layer(torch.randn(2, 4)).sum().backward()
    if step % 10 == 9:
        dist.barrier()
)py",
    .good = R"py(
layer = nn.Linear(4, 4)
for step in range(100):
    layer(torch.randn(2, 4)).sum().backward()
    if step % 10 == 0:
        dist.barrier()
)py",
    .check = find_not_reached,
};

}  // namespace shardlens::rules
