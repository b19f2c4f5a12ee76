#include <cstdint>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/memory.h"
#include "server/analysis/rules/rules.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

std::string way_out(const MemoryUse& use) {
  return use.activations * 2 > use.total()
             ? "use activation checkpointing, sequence parallelism or a smaller batch"
             : "shard the parameters over more ranks";
}

void find_memory_budget(const Evidence& evidence, Findings& findings) {
  const std::int64_t budget = evidence.settings().memory_budget;
  const Trace* worst = nullptr;
  std::vector<int> ranks;
  const auto peak_of = [&](const Trace* trace) { return evidence.memory(*trace).peak.use.total(); };
  for (const Trace* trace : evidence.ranks()) {
    if (budget > 0 && peak_of(trace) > budget) {
      worst = worst == nullptr || peak_of(trace) > peak_of(worst) ? trace : worst;
      ranks.push_back(trace->rank);
    }
  }
  if (worst == nullptr) {
    return;
  }
  const Memory& memory = evidence.memory(*worst);
  const MemoryUse& use = memory.peak.use;
  findings.push_back(
      {.severity = Severity::kError,
       .message = fmt::format("rank {} needs {} at its peak, over the budget of {}", worst->rank,
                              spell_bytes(use.total()), spell_bytes(budget)),
       .location = memory.peak_location,
       .label = fmt::format("the peak is here, in the {} phase", spell(memory.peak.phase)),
       .notes = {spell_parts(use)},
       .help = {way_out(use)},
       .ranks = ranks.size() == evidence.ranks().size() ? std::vector<int>() : ranks});
}

}  // namespace

const Rule kMemoryBudget{
    .name = "memory-budget",
    .severity = Severity::kError,
    .summary = "a rank's peak memory is over the configured budget",
    .explanation = R"(The peak is the largest sum of live tensors from the first forward pass on,
over all recorded ranks. It leaves out the allocator's cache, kernel workspaces and NCCL's
buffers, so keep the budget below the device's size. Without `memory-budget` the rule is silent.)",
    .bad = R"py(
model = nn.Sequential(nn.Linear(256, 1024), nn.Linear(1024, 256))
model(torch.randn(4, 256)).sum().backward()
)py",
    .good = R"py(
model = nn.Sequential(nn.Linear(256, 1024), nn.Linear(1024, 256))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
model(torch.randn(4, 256)).sum().backward()
)py",
    .configuration = R"toml(
memory-budget = "3 MiB"
)toml",
    .check = find_memory_budget,
};

}  // namespace shardlens::rules
