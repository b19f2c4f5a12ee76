#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/failures.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

constexpr int kStepsBack = 6;

/// What the user knows `value` by. Inside `clip_grad_norm_` that is the gradient it is the norm of.
Id named_ancestor(const Trace& trace, const Sources& sources, Id value) {
  Id ancestor = value;
  for (int step = 0; step < kStepsBack; ++step) {
    if (!name_of(trace, sources, ancestor, "").empty()) {
      return ancestor;
    }
    const Id producer = trace.values[ancestor].producer;
    if (producer == kNone || trace.ops[producer].input_count == 0) {
      break;
    }
    const auto outputs = trace.outputs(trace.ops[producer]);
    const auto inputs = trace.inputs(trace.ops[producer]);
    ancestor = inputs[inputs.size() == outputs.size()
                          ? std::ranges::find(outputs, ancestor) - outputs.begin()
                          : 0];
  }
  return value;
}

void find_mesh_mismatch(const Evidence& evidence, Findings& findings) {
  for (const Failure& failure : evidence.failures()) {
    if (failure.kind != Failure::Kind::kMeshMismatch) {
      continue;
    }
    const Trace& trace = *failure.trace;
    std::vector<Id> operands;
    std::vector<std::string> meshes;
    for (const Id operand : failure.operands()) {
      const Id mesh = trace.type_of(operand).mesh;
      if (mesh != kNone && std::ranges::count(operands, mesh, [&](Id other) {
                             return trace.type_of(other).mesh;
                           }) == 0) {
        operands.push_back(operand);
        meshes.push_back(spell_mesh(trace.meshes[mesh]));
      }
    }
    Diagnostic diagnostic = failure.diagnose(
        meshes.size() < 2 ? first_line(failure.fact->text("message"))
                          : fmt::format("the operands of {} lie on different meshes, {}",
                                        failure.operation(), fmt::join(meshes, " and ")));
    for (std::size_t index = 0; index < operands.size(); ++index) {
      const Id known = named_ancestor(trace, evidence.sources(), operands[index]);
      diagnostic.notes.push_back(
          (known == operands[index] ? "" : "one comes from ") +
          (known == operands[index]
               ? describe(trace, evidence.sources(), known, "one operand")
               : fmt::format("{}, on {}", name_of(trace, evidence.sources(), known, ""),
                             meshes[index])));
      relate(diagnostic, origin_of(trace, operands[index]), "this lies on " + meshes[index]);
    }
    diagnostic.help = {
        "put all of them on one mesh: a module that the parallel plan leaves out can be replicated "
        "with `distribute_module`",
        "or treat each mesh's tensors apart, and combine the results of `full_tensor()`"};
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kMeshMismatch{
    .name = "mesh-mismatch",
    .severity = Severity::kError,
    .summary = "operands on different meshes",
    .explanation = R"(All DTensors of one operator must lie on one mesh. With FSDP2 and tensor
parallelism together, the parameters that the plan leaves out lie on the data-parallel mesh
alone, and `clip_grad_norm_` or a `foreach` optimizer then meets two meshes.)",
    .bad = R"py(
other = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "sp"))
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
y = distribute_tensor(torch.randn(4, 8), other, [Replicate(), Shard(0)])
z = torch.stack([x, y])
)py",
    .good = R"py(
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
y = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
z = torch.stack([x, y])
)py",
    .check = find_mesh_mismatch,
};

}  // namespace shardlens::rules
