#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/loss_flow.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/explanation.h"
#include "server/analysis/variance/operators.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

/// A script that puts the ranks' results together takes a statistic for each row beside them, and
/// sends it. Up to this many may be packed into one tensor.
constexpr std::int64_t kPacked = 4;

bool is_put_right(const Contradiction& found) {
  using variance::Family;
  const Trace& trace = *found.trace;
  const Op& op = trace.ops[found.op];
  const variance::Operator own = variance::classify(trace.calls[op.call]);
  const TensorType& type = trace.type_of(found.value);
  const std::int64_t rows =
      type.elements() / std::max<std::int64_t>(type.shape.at(found.state.dim), 1);
  bool has_statistic = own.family != Family::kNonlinear;
  bool sends_one = false;
  for (const Op& other : trace.ops) {
    const Call& call = trace.calls[other.call];
    if (trace.contexts[other.context].phase != Phase::kForward) continue;
    for (const Id input : trace.inputs(other)) {
      const std::int64_t elements = trace.type_of(input).elements();
      if (call.collective || call.name == "dtensor.from_local") {
        sends_one = sends_one || (rows > 0 && elements % rows == 0 && elements <= kPacked * rows &&
                                  (call.collective || elements < type.elements()));
      } else if (!has_statistic &&
                 trace.values[input].storage == trace.values[found.value].storage) {
        const variance::Operator known = variance::classify(call);
        has_statistic = known.family == Family::kStatistic || known.family == Family::kSum;
      }
    }
  }
  return has_statistic && sends_one;
}

void find_shard_as_whole(const Evidence& evidence, Findings& findings) {
  for (const Repeated& repeated :
       contradictions_of(evidence, {Contradiction::Kind::kShardAsWhole})) {
    const Contradiction& first = repeated.first();
    const Trace& trace = *first.trace;
    if (!reaches_a_loss(trace, first.op) || is_put_right(first)) continue;
    std::string name(variance::classify(trace.calls[trace.ops[first.op].call]).name);
    for (const std::string_view prefix : {"_", "safe_", "fused_", "native_", "linalg_vector_"}) {
      if (name.starts_with(prefix)) name.erase(0, prefix.size());
    }
    Diagnostic diagnostic{
        .message =
            fmt::format("this `{}` runs along dimension {}, of which each {} rank has only a "
                        "part, but its result is used as that of the whole",
                        name, first.state.dim, repeated.axes()),
        .location = repeated.location,
        .label = "its input comes from " + spell_cause(first, evidence.sources()),
        .help = {fmt::format("all-reduce its sums over {}, or gather the dimension first; on a "
                             "DTensor, torch does that by itself",
                             repeated.axes())}};
    relate_cause(diagnostic, first);
    relate_callers(diagnostic, trace, trace.contexts[trace.ops[first.op].context].frame);
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kShardAsWhole{
    .name = "shard-as-whole",
    .severity = Severity::kWarning,
    .summary = "a softmax, norm or mean over one shard is used as that of the whole tensor",
    .explanation = R"(A plain tensor does not know that it is a shard. A softmax over a rank's
part of the vocabulary, or a norm over its part of the features, runs without an error and gives
another result than one device does.

It is reported when the dimension is known to be sharded, the result goes into a loss, and the ranks
exchange no statistic that could put it right. The batch dimension does not count.)",
    .bad = R"py(
head = parallelize_module(nn.Linear(8, 16), mesh, ColwiseParallel())
head(torch.ones(4, 8)).log_softmax(-1).sum().backward()
)py",
    .good = R"py(
head = parallelize_module(nn.Linear(8, 16), mesh, ColwiseParallel(output_layouts=Replicate()))
head(torch.ones(4, 8)).log_softmax(-1).sum().backward()
)py",
    .is_silent_fault = true,
    .check = find_shard_as_whole,
};

}  // namespace shardlens::rules
