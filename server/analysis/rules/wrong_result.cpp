#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"

namespace shardlens::rules {

const Rule kWrongResult{
    .name = "wrong-result",
    .severity = Severity::kError,
    .summary = "validation found a value or gradient that differs from the unsharded one",
    .explanation = R"(Sharding must not change what a model computes. `shardlens validate` runs
the captured graphs with real numbers and compares them with the unsharded model's.)",
    .bad = R"py(
class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(8, 32), nn.Linear(16, 8)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(gate.sigmoid() * up)

model = parallelize_module(Gated(), mesh, {"gate_up": ColwiseParallel(), "down": RowwiseParallel()})
model(torch.randn(4, 8)).sum().backward()
)py",
    .good = R"py(
class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))

plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
parallelize_module(Gated(), mesh, plan)(torch.randn(4, 8)).sum().backward()
)py",
};

}  // namespace shardlens::rules
