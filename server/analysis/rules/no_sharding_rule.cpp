#include <utility>

#include "server/analysis/failures.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

void find_no_sharding_rule(const Evidence& evidence, Findings& findings) {
  for (const Failure& failure : evidence.failures()) {
    if (failure.kind != Failure::Kind::kNoShardingRule) {
      continue;
    }
    const Trace& trace = *failure.trace;
    Diagnostic diagnostic = failure.diagnose(
        failure.fact->op == kNone ? first_line(failure.fact->text("message"))
                                  : "DTensor has no sharding rule for " + failure.operation());
    failure.describe_operands(diagnostic, evidence.sources());
    diagnostic.notes.push_back("this is torch " + trace.torch_version);
    diagnostic.help = {
        "if it works on each shard alone, call it on `to_local()` and wrap the result with "
        "`DTensor.from_local`, or use `local_map`",
        "or give it a rule with `torch.distributed.tensor.experimental.register_sharding`"};
    if (failure.operation() == "`fill_`") {
      diagnostic.help = {
          "assigning a number to a slice ends up here: write through a mask, with "
          "`masked_fill_`, or to this rank's part of `to_local()`"};
    }
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kNoShardingRule{
    .name = "no-sharding-rule",
    .severity = Severity::kError,
    .summary = "an operator that DTensor cannot shard",
    .explanation = R"(DTensor needs a rule for each operator that says which placements it accepts
and which it produces. Custom operators have none until one is registered, and a few of PyTorch's
own lack one too.)",
    .bad = R"py(
@torch.library.custom_op("demo::cap", mutates_args=())
def cap(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()

cap.register_fake(torch.empty_like)
y = cap(distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)]))
)py",
    .good = R"py(
@torch.library.custom_op("demo::cap", mutates_args=())
def cap(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()

x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
y = DTensor.from_local(cap(x.to_local()), mesh, x.placements)
)py",
    .check = find_no_sharding_rule,
};

}  // namespace shardlens::rules
