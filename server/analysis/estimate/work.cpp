#include "server/analysis/estimate/work.h"

#include <algorithm>

#include "server/analysis/estimate/arithmetic_kernels.h"
#include "server/analysis/estimate/fusion.h"
#include "server/analysis/estimate/layout.h"
#include "server/analysis/estimate/memory_kernels.h"
#include "server/analysis/variance/operators.h"

namespace shardlens::estimate {
namespace {

// What the host takes to issue an op, with Python and autograd.
constexpr double kViewHostSeconds = 2e-6;
constexpr double kKernelHostSeconds = 8e-6;
constexpr double kOperandHostSeconds = 0.5e-6;
constexpr double kDTensorHostSeconds = 30e-6;
constexpr double kDTensorOperandHostSeconds = 3e-6;
constexpr double kCollectiveHostSeconds = 40e-6;

constexpr double kHostBandwidth = 20e9;  ///< Of an op on a rank's share of the host's cores.
constexpr double kPcieBandwidth = 25e9;

/// The bytes of an op's tensors, by where they are.
struct Operands {
  Operands(const Step& step, const Op& op) {
    for (const auto values : {step.trace.inputs(op), step.trace.outputs(op)}) {
      for (const Id value : values) {
        const bool is_on_gpu = step.is_on_gpu(step.trace.values[value].storage);
        (is_on_gpu ? on_gpu : on_host) += footprint(step.trace.type_of(value));
      }
    }
  }

  double on_gpu = 0;
  double on_host = 0;
};

Kernel kernel_for(const Step& step, const Op& op, Operator what, const Hardware& hardware) {
  const Call& call = step.trace.calls[op.call];
  if (op.compound) {
    return {.host_seconds = kDTensorHostSeconds + (op.input_count * kDTensorOperandHostSeconds)};
  }
  if (call.collective) return {.host_seconds = kCollectiveHostSeconds};
  if (call.kind == Call::Kind::kRead) {
    return {.host_seconds = kViewHostSeconds, .blocks_host = Operands(step, op).on_gpu > 0};
  }
  if (what.family == Family::kNoKernel) return {.host_seconds = kViewHostSeconds};

  const Operands bytes(step, op);
  const double issue = kKernelHostSeconds + (op.input_count * kOperandHostSeconds);
  if (bytes.on_gpu == 0) return {.host_seconds = issue + (bytes.on_host / kHostBandwidth)};
  if (what.family == Family::kCopy && bytes.on_host > 0) {
    const Argument* non_blocking = variance::find_argument(call, "non_blocking");
    return {.seconds = kLaunchSeconds + (std::min(bytes.on_host, bytes.on_gpu) / kPcieBandwidth),
            .host_seconds = issue,
            .blocks_host = non_blocking == nullptr || non_blocking->integer == 0};
  }
  const std::optional<Kernel> arithmetic = arithmetic_kernel(step, op, what, hardware);
  Kernel kernel = arithmetic ? *arithmetic : memory_kernel(step.trace, op, what.family, hardware);
  kernel.seconds += kLaunchSeconds;
  kernel.host_seconds = issue;
  return kernel;
}

}  // namespace

Work::Work(const Trace& trace, const Hardware& hardware)
    : step(trace), kernels(step.end - step.first) {
  std::vector<Operator> operators;
  for (const Call& call : trace.calls) operators.push_back(classify(call));
  for (Id op = step.first; op < step.end; ++op) {
    if (!step.repeats(op)) continue;
    Kernel& kernel = kernels[op - step.first];
    kernel = kernel_for(step, trace.ops[op], operators[trace.ops[op].call], hardware);
    if (step.context_of(op).recompute) kernel.ideal_seconds = 0;
  }
  has_compiled_code = fuse_compiled_regions(step, operators, hardware, kernels);
}

}  // namespace shardlens::estimate
