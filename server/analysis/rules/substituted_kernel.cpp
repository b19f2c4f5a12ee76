#include <set>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"

namespace shardlens::rules {
namespace {

void find_substituted_kernel(const Evidence& evidence, Findings& findings) {
  std::vector<const Trace*> traces(evidence.ranks().begin(), evidence.ranks().end());
  if (evidence.capture().validation) traces.push_back(evidence.capture().validation.get());
  std::set<std::string> told;
  for (const Trace* trace : traces) {
    for (const Fact& fact : trace->facts) {
      if (fact.kind != "substitute" || !told.insert(fact.text("package")).second) continue;
      findings.push_back(
          {.severity = Severity::kNote,
           .message = fmt::format("{} cannot run here, so torch's ops substitute for its kernels",
                                  fact.text("package")),
           .location = trace->location_of_frame(fact.frame)});
    }
  }
}

}  // namespace

const Rule kSubstitutedKernel{
    .name = "substituted-kernel",
    .severity = Severity::kNote,
    .summary = "a package of GPU kernels is replaced by torch's ops",
    .explanation = R"(flash-attn, apex, Transformer Engine and DeepSpeed's optimizers need a GPU.
Where one of them cannot run, shardlens computes the same with torch's ops, which keep the same
tensors for the backward pass. So the script is checked and validated, but the package's own kernels
are not. [Compatibility](compatibility.md#packages-of-gpu-kernels) lists what is covered.)",
    .bad = R"py(
from flash_attn import flash_attn_func

x = torch.randn(2, 16, 4, 8, dtype=torch.bfloat16)
y = flash_attn_func(x, x, x, causal=True)
)py",
    .good = R"py(
x = torch.randn(2, 4, 16, 8, dtype=torch.bfloat16)
y = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
)py",
    .check = find_substituted_kernel,
};

}  // namespace shardlens::rules
