#include "server/analysis/rule.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens {
namespace {

// Rules run in this order. Only the last can know which suppressions hid nothing.
constexpr std::array kRules{
    &rules::kMixedTensor,         &rules::kNoShardingRule,      &rules::kBadView,
    &rules::kMeshMismatch,        &rules::kRuntimeError,        &rules::kCollectiveMismatch,
    &rules::kWrongGradient,       &rules::kWrongResult,         &rules::kLostWrite,
    &rules::kPartialEscape,       &rules::kReplicaDivergence,   &rules::kMissingWait,
    &rules::kUninitializedTensor, &rules::kUntrainedParameter,  &rules::kBrokenTie,
    &rules::kRecomputeMismatch,   &rules::kLocalClipping,       &rules::kUnreducedGradient,
    &rules::kRescaledGradient,    &rules::kShardAsWhole,        &rules::kSameSamples,
    &rules::kUnsharedSkip,        &rules::kCheckpointCollision, &rules::kIncompleteCheckpoint,
    &rules::kDroppedGradient,     &rules::kUnequalTokenCounts,  &rules::kUnusedPlan,
    &rules::kGraphBreak,          &rules::kRecompile,           &rules::kImplicitCollective,
    &rules::kRedundantCollective, &rules::kUnevenShard,         &rules::kExportFailure,
    &rules::kGlobalStateLeak,     &rules::kMemoryBudget,        &rules::kCommunicationRegression,
    &rules::kSimulationLimit,     &rules::kSubstitutedKernel,   &rules::kNotReached,
    &rules::kUnusedSuppression,
};

constexpr std::string_view kIntroduction = R"(# Rules

<!-- Generated from server/analysis/rules/; analysis.md says how. -->

`shardlens explain RULE` prints one entry of this page. [Analysis](analysis.md) describes how the
silent faults are found, and [Configuration](configuration.md) how to change a rule's severity.

A comment hides the named rules on its statement. On a line of its own, it applies to the next
statement. Without the brackets it hides every rule.

```python
value = total.item()  # shardlens: ignore[partial-escape, graph-break] each rank logs its share
```
)";

std::string_view default_of(const Rule& rule) {
  return rule.severity_note.empty() ? spell(rule.severity) : rule.severity_note;
}

std::string code_block(std::string_view title, std::string_view language, std::string_view code) {
  if (code.empty()) {
    return {};
  }
  code.remove_prefix(code.starts_with('\n') ? 1 : 0);
  return fmt::format("\n{}\n\n```{}\n{}```\n", title, language, code);
}

}  // namespace

std::span<const Rule* const> all_rules() { return kRules; }

const Rule* find_rule(std::string_view name) {
  const auto* const found = std::ranges::find(kRules, name, &Rule::name);
  return found == kRules.end() ? nullptr : *found;
}

std::string_view nearest_rule(std::string_view name) {
  const auto distance = [&](const Rule* rule) {
    return name.size() > 3 && rule->name.find(name) != std::string_view::npos
               ? 1
               : edit_distance(name, rule->name);
  };
  const Rule* nearest = std::ranges::min(kRules, {}, distance);
  return distance(nearest) <= std::ssize(nearest->name) / 3 ? nearest->name : std::string_view();
}

std::string_view spell(Severity severity) {
  switch (severity) {
    case Severity::kError:
      return "error";
    case Severity::kWarning:
      return "warning";
    case Severity::kNote:
      return "note";
  }
  return {};
}

std::string_view example_preamble() {
  return R"py(import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
torch.manual_seed(0)
)py";
}

std::string render_manual(const Rule& rule) {
  return fmt::format("## {}\n\nFinds: {}.\n\nDefault: {}.\n\n{}\n", rule.name, rule.summary,
                     default_of(rule), rule.explanation) +
         code_block("With this configuration:", "toml", rule.configuration) +
         code_block("Reported:", "python", rule.bad) + code_block("Instead:", "python", rule.good);
}

std::string render_rule_reference() {
  std::string page(kIntroduction);
  page += "\n| Rule | Finds | Default |\n|---|---|---|\n";
  for (const Rule* rule : kRules) {
    page += fmt::format("| [`{0}`](#{0}) | {1} | {2} |\n", rule->name, rule->summary,
                        default_of(*rule));
  }
  page += code_block("Every example runs on two ranks, after these lines:", "python",
                     example_preamble());
  for (const Rule* rule : kRules) {
    page += "\n" + render_manual(*rule);
  }
  return page;
}

}  // namespace shardlens
