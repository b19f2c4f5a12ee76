#include <algorithm>
#include <string>
#include <string_view>

#include <fmt/format.h>

#include "server/analysis/cost.h"
#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/suppressions.h"

namespace shardlens::rules {
namespace {

/// Whether this capture could have shown a finding of the rule. Null stands for any rule.
bool could_fire(const Rule* rule, const Evidence& evidence) {
  const Capture& capture = evidence.capture();
  if (rule == &kGraphBreak || rule == nullptr) {
    return capture.dynamo && capture.dynamo->ending == Trace::Ending::kFinished;
  }
  if (rule == &kRecompile) {
    return capture.dynamo && count_steps(*evidence.ranks().front()) > 1;
  }
  if (rule == &kWrongResult) {
    return capture.validation != nullptr;
  }
  if (rule == &kExportFailure) {
    return capture.exported != nullptr;
  }
  if (rule == &kMemoryBudget) {
    return evidence.settings().memory_budget > 0;
  }
  return rule->check != nullptr && rule != &kUnusedSuppression;
}

/// Whether anything was seen to run in the block of the statement. Another target may run the rest.
bool was_reached(const Suppression& suppression, const Evidence& evidence) {
  const std::string& file = suppression.name.file;
  syntax::Node block = evidence.sources().node({file, suppression.statement});
  while (block && block.kind() != "block") {
    block = block.parent();
  }
  return !block || std::ranges::any_of(evidence.ranks(), [&](const Trace* trace) {
    const auto inside = [&](Id range) {
      return range != kNone && block.range().contains(trace->ranges[range].range) &&
             trace->files[trace->ranges[range].file].path == file;
    };
    return std::ranges::any_of(trace->contexts, [&](const Context& context) {
      for (Id frame = context.frame; frame != kNone; frame = trace->frames[frame].caller) {
        if (inside(trace->frames[frame].range)) {
          return true;
        }
      }
      return false;
    });
  });
}

Diagnostic of_unknown_rule(const Suppression& suppression) {
  Diagnostic diagnostic{
      .message = fmt::format("there is no rule `{}`, so this hides nothing", suppression.rule),
      .location = suppression.name};
  if (const std::string_view nearest = nearest_rule(suppression.rule); !nearest.empty()) {
    diagnostic.help.push_back(fmt::format("did you mean `{}`?", nearest));
    diagnostic.fixes.push_back(
        {fmt::format("Change to {}", nearest), {{suppression.name, std::string(nearest)}}});
  }
  return diagnostic;
}

void find_unused_suppression(const Evidence& evidence, Findings& findings) {
  if (evidence.ranks().empty() || !evidence.complete()) {
    return;
  }
  for (const Suppression& suppression : evidence.suppressions().all()) {
    const Rule* rule = find_rule(suppression.rule);
    if (rule == nullptr && !suppression.rule.empty()) {
      findings.push_back(of_unknown_rule(suppression));
    } else if (!suppression.used && evidence.failures().empty() && could_fire(rule, evidence) &&
               was_reached(suppression, evidence)) {
      findings.push_back(
          {.message = rule == nullptr
                          ? "there is no finding here to suppress"
                          : fmt::format("there is no `{}` here to suppress", rule->name),
           .location = suppression.name,
           .help = {"remove it"},
           .fixes = {
               {"Remove the suppression", {{{suppression.name.file, suppression.removal}, ""}}}}});
    }
  }
}

}  // namespace

const Rule kUnusedSuppression{
    .name = "unused-suppression",
    .severity = Severity::kWarning,
    .summary = "a `# shardlens: ignore[rule]` that hides nothing",
    .explanation = R"(A comment that has outlived its finding will hide the next one. It is
reported only after a complete run that reached its code and in which its rule could have fired.)",
    .bad = R"py(
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
print(x.sum().full_tensor().item())  # shardlens: ignore[partial-escape]
)py",
    .good = R"py(
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
print(x.sum().full_tensor().item())
)py",
    .check = find_unused_suppression,
};

}  // namespace shardlens::rules
