#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/failures.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

Diagnostic retell_mixed_tensor(const Failure& failure, const Sources& sources) {
  const Trace& trace = *failure.trace;
  Id plain = kNone;
  Id distributed = kNone;
  for (const Id operand : failure.operands()) {
    const TensorType& type = trace.type_of(operand);
    if (type.is_dtensor() && distributed == kNone) {
      distributed = operand;
    } else if (!type.is_dtensor() && (plain == kNone || trace.type_of(plain).shape.empty())) {
      plain = operand;
    }
  }
  if (plain == kNone || distributed == kNone) {
    Diagnostic diagnostic = failure.diagnose(
        fmt::format("{} gets both a plain tensor and a DTensor", failure.operation()));
    diagnostic.notes.push_back("torch says: " + first_line(failure.fact->text("message")));
    return diagnostic;
  }
  const std::string name = name_of(trace, sources, plain, "one operand");
  const std::string other = name_of(trace, sources, distributed, "");
  Diagnostic diagnostic = failure.diagnose(
      fmt::format("{} is a plain tensor, but {} combines it with {}a DTensor that is {}", name,
                  failure.operation(), other.empty() ? "" : other + ", ",
                  spell_placements_on_axes(trace, trace.type_of(distributed))));
  diagnostic.label = fmt::format("{} meets {}", spell_type(trace.type_of(plain)),
                                 spell_type(trace.type_of(distributed)));
  relate(diagnostic, origin_of(trace, plain), "the plain tensor is made here");
  relate(diagnostic, origin_of(trace, distributed), "the DTensor is made here");
  return diagnostic;
}

void find_mixed_tensor(const Evidence& evidence, Findings& findings) {
  for (const Failure& failure : evidence.failures()) {
    if (failure.kind != Failure::Kind::kMixedTensor) {
      continue;
    }
    Diagnostic diagnostic = retell_mixed_tensor(failure, evidence.sources());
    const std::string traceback = failure.fact->text("traceback");
    const auto passes = [&](std::string_view name) {
      return traceback.find(name) != std::string::npos;
    };
    if (passes("in load_state_dict")) {
      diagnostic.help = {
          "load a full checkpoint before the model is sharded, or with `set_model_state_dict` of "
          "`torch.distributed.checkpoint.state_dict` and `full_state_dict=True`"};
    } else if (passes("in clip_grad_norm_")) {
      diagnostic.help = {
          "distribute every parameter: a module that the plan leaves out can be replicated with "
          "`distribute_module`"};
    } else if (passes("torch/optim/")) {
      diagnostic.help = {
          "distribute every parameter, put the plain ones in a group of their own, or pass "
          "`foreach=False`"};
    } else {
      diagnostic.help = {
          "if the plain tensor is the same on all ranks, wrap it: `DTensor.from_local(tensor, "
          "mesh, [Replicate()])`",
          "or work on local tensors: `to_local()`, or `use_local_output=True` in the plan"};
    }
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kMixedTensor{
    .name = "mixed-tensor",
    .severity = Severity::kError,
    .summary = "a plain tensor meets a DTensor",
    .explanation = R"(An operator takes either DTensors or plain tensors: DTensor cannot guess how
a plain tensor lies on the mesh. The usual ones are buffers, masks and tables made in `forward`,
and the parameters of modules that the parallel plan leaves out.)",
    .bad = R"py(
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
y = x * torch.arange(8.0)
)py",
    .good = R"py(
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
y = x * DTensor.from_local(torch.arange(8.0), mesh, [Replicate()])
)py",
    .check = find_mixed_tensor,
};

}  // namespace shardlens::rules
