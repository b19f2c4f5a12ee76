#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/validation/summary.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

/// For the causes that a comparison of the whole step tells apart.
using WayOut = std::pair<std::string_view, std::string_view>;
constexpr std::array kWaysOut{
    WayOut{"unreduced",
           "ranks that hold the same parameter must reduce its gradient before the step"},
    WayOut{"drift", "ranks that hold the same parameter must all get its update"},
    WayOut{"scale",
           "divide a sum over ranks by the number of batches that went into it, and only once"},
    WayOut{"gradient", "check what reduces, scales or clips the gradient here"},
    WayOut{"update",
           "the gradient is right: check that the optimizer computes the same on a shard as on the "
           "whole, and that its result reaches the model"},
    WayOut{"printed", "the training is right: check how this number is reduced over the ranks"},
    WayOut{"stage_scale",
           "scale the gradients of all stages alike, and add up those of a tied weight"},
    WayOut{"stages", "send back the gradient of the input of this very micro-batch, unchanged"},
};

std::string headline(const Fact& fact) {
  const std::string oracle = fact.text("oracle");
  const std::string cause = fact.text("cause");
  const std::string operation = fact.text("operation");
  const bool backward = fact.text("phase") == "backward";
  if (cause == "lost_write") {
    return "this write lands on a redistributed copy, so the tensor that was sliced does not "
           "change";
  }
  if (cause == "read") {
    return fmt::format("this reads one rank's term of a pending reduction on `{}`, not the value",
                       fact.text("axis"));
  }
  if (oracle == "replicas") {
    return fmt::format("{} is declared replicated on `{}`, but ranks {:.0f} and {:.0f} differ",
                       backward ? "the gradient of this value" : "a value here", fact.text("axis"),
                       fact.number("other_rank"), fact.number("rank"));
  }
  const std::string subject =
      fmt::format("the {} of `{}`", backward ? "backward" : "result", operation);
  if (oracle == "operations") return subject + " differs from the same op's on full tensors";
  return fmt::format("{} is the first value that differs from {}",
                     operation.empty() ? fact.text("subject") : subject, spell_reference(fact));
}

std::vector<std::string> ways_out(const Fact& fact) {
  const std::string cause = fact.text("cause");
  if (cause == "lost_write") {
    return {"write to `to_local()` on the ranks that hold these elements, or use `masked_fill_`"};
  }
  if (cause == "read") return {"call `full_tensor()` first"};
  if (const auto* found = std::ranges::find(kWaysOut, cause, &WayOut::first);
      found != kWaysOut.end()) {
    return {std::string(found->second)};
  }
  if (fact.text("oracle") == "replicas" && fact.text("phase") == "backward") {
    return {"if each rank holds a term of the gradient, pass `grad_placements=[Partial()]`"};
  }
  if (fact.text("oracle") == "replicas") {
    return {"give these ranks the same data and seed, or declare the value `Shard` or `Partial`"};
  }
  if (fact.text("oracle") == "operations") {
    return {"redistribute the operands to `Replicate()` first; the op's sharding rule is at fault"};
  }
  if (fact.text("oracle") == "exported") {
    return {
        "look for code that acts otherwise while it is traced; `shardlens graph` shows the graph"};
  }
  std::vector<std::string> help = {
      "check that this line means the same on a shard as on the whole"};
  if (fact.text("reference") != "function") {
    help.emplace_back("if the unsharded model is built in another way, name it with `reference`");
  }
  return help;
}

std::string size_of_error(const Fact& fact) {
  std::string text = fact.flag("finite")
                         ? fmt::format("relative error {:.2g}, where rounding explains {:.1e}",
                                       fact.number("error"), fact.number("tolerance"))
                         : "one of the two is not finite";
  if (fact.number("factor") != 0) {
    text += fmt::format("; the value is {:.3g} times the expected one", fact.number("factor"));
  }
  return text;
}

void find_wrong_result(const Evidence& evidence, Findings& findings) {
  const Trace* trace = evidence.capture().validation.get();
  if (trace == nullptr) return;
  for (const Fact& fact : trace->facts) {
    if (fact.kind != "divergence") continue;
    Diagnostic finding{.severity = Severity::kError,
                       .message = fmt::format("{}: expected {}, found {}", headline(fact),
                                              fact.text("expected"), fact.text("found")),
                       .location = trace->location_of_frame(fact.frame),
                       .label = fmt::format("on rank {:.0f}", fact.number("rank")),
                       .notes = {size_of_error(fact)},
                       .help = ways_out(fact),
                       .ranks = {static_cast<int>(fact.number("rank"))}};
    if (!fact.text("element").empty()) finding.label += ", at element " + fact.text("element");
    if (!fact.text("module").empty()) {
      finding.notes.push_back(fmt::format("in module `{}`", fact.text("module")));
    }
    if (!fact.text("subject").empty() && !fact.text("operation").empty()) {
      finding.notes.push_back(fmt::format("{} is then wrong, with a relative error of {:.2g}",
                                          fact.text("subject"), fact.number("subject_error")));
    }
    relate_callers(finding, *trace, fact.frame);
    findings.push_back(std::move(finding));
  }
}

}  // namespace

const Rule kWrongResult{
    .name = "wrong-result",
    .severity = Severity::kError,
    .summary = "validation found a value or gradient that differs from the unsharded one",
    .explanation = R"(Sharding must not change what a model computes. `shardlens validate` runs
the recorded step with real numbers and compares it with one device's on the whole batch. The finding
stands at the first value that diverges and that a wrong output, gradient or update depends on.)",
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
    .check = find_wrong_result,
};

}  // namespace shardlens::rules
