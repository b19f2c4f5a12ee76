#include <string>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"

namespace shardlens::rules {
namespace {

void find_global_state_leak(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    for (const Fact& fact : trace->facts) {
      // A script that did not reach its end may have been about to undo it.
      if (fact.kind == "pytree_leak" && trace->ending == Trace::Ending::kFinished) {
        const std::string name = fact.text("class");
        findings.push_back(
            {.message = fmt::format("`{}` stays registered with pytree, which changes how Dynamo "
                                    "traces every later DTensor",
                                    name),
             .location = trace->location_of_frame(fact.frame),
             .help = {fmt::format(
                 "call `torch.utils._pytree._deregister_pytree_node({})` in a `finally` block",
                 name)}});
      }
    }
  }
}

}  // namespace

const Rule kGlobalStateLeak{
    .name = "global-state-leak",
    .severity = Severity::kWarning,
    .summary = "`DTensorSpec` is left registered with pytree",
    .explanation = R"(Registering `DTensorSpec` as a pytree constant gets DTensors through
`torch.export`, but the registration is global. While it lasts, Dynamo decomposes DTensor
operators differently, and code that compiled before can fail.)",
    .bad = R"py(
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils import _pytree

_pytree.register_constant(DTensorSpec)
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)]).sin()
)py",
    .good = R"py(
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils import _pytree

_pytree.register_constant(DTensorSpec)
try:
    x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)]).sin()
finally:
    _pytree._deregister_pytree_node(DTensorSpec)
)py",
    .check = find_global_state_leak,
};

}  // namespace shardlens::rules
