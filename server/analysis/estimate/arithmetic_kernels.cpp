#include "server/analysis/estimate/arithmetic_kernels.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "server/analysis/estimate/layout.h"
#include "server/analysis/variance/operators.h"

namespace shardlens::estimate {
namespace {

constexpr double kTile = 128;
/// The share of their peak at which the ordinary cores multiply large matrices.
constexpr double kPlainCoreEfficiency = 0.78;
/// Filling the pipeline and storing a tile take as long as this much of the inner dimension.
constexpr double kTileOverhead = 96;
/// Above this length of the inner dimension, cuBLAS also divides that among multiprocessors.
constexpr double kSplitDepth = 2048;
/// Rows that do not start at multiples of 16 bytes rule out the fast kernels. The others reach so
/// many FLOP a cycle, times the square root of the bytes to which the rows are aligned.
constexpr double kMisalignedFlopsPerCycle = 400;
constexpr double kProductBandwidthShare = 0.8;

/// cuDNN's share of what a product of the same size reaches.
constexpr double kConvolutionEfficiency = 0.7;
/// One filter for each channel leaves nothing for the tensor cores.
constexpr double kDepthwiseFlopsPerCycle = 22;
/// The same in float32 with the channels last, which cuDNN does not serve well.
constexpr double kDepthwiseFloatFlopsPerCycle = 3.7;

/// FlashAttention 2 and the memory-efficient kernel use the instructions of an A100 on every GPU.
constexpr double kFlashFlopsPerCycle = 1400;
constexpr double kEfficientFlopsPerCycle = 600;
constexpr double kEfficientFloatFlopsPerCycle = 130;
/// cuDNN's attention, as a share of what a large product reaches.
constexpr double kCudnnAttentionEfficiency = 0.68;
/// Narrow heads leave too little arithmetic for each exponential, and wide ones too few registers.
constexpr double kBestHeadWidth = 128;
constexpr double kOtherFlashWidths = 0.88;
constexpr double kOtherCudnnWidths = 0.68;

double round_up(double size, double multiple) { return std::ceil(size / multiple) * multiple; }

struct Rate {
  double peak = 0;
  double sustained = 0;
};

Rate rate_of(const TensorType& type, bool tf32, const Hardware& hardware) {
  const auto on_tensor_cores = [&](double peak) {
    return Rate{peak, peak * hardware.matmul_efficiency};
  };
  if (type.item_bytes <= 2) {
    return on_tensor_cores(type.item_bytes == 2 ? hardware.bf16 : hardware.fp8);
  }
  if (tf32 && type.dtype == "f32") return on_tensor_cores(hardware.tf32);
  return {hardware.fp32, hardware.fp32 * kPlainCoreEfficiency};
}

double traffic_seconds(const Trace& trace, const Op& op, const Hardware& hardware) {
  double bytes = 0;
  for (const auto values : {trace.inputs(op), trace.outputs(op)}) {
    for (const Id value : values) bytes += footprint(trace.type_of(value));
  }
  return bytes / (kProductBandwidthShare * hardware.memory_bandwidth);
}

/// The bytes, up to 16, of which the start of each of a matrix's rows is a multiple.
std::int64_t alignment_of(const TensorType& type) {
  if (size_from_end(type, 1) == 1 || size_from_end(type, 2) == 1) return 16;
  const std::int64_t leading = std::max(stride_from_end(type, 1), stride_from_end(type, 2));
  return std::gcd(leading % 16 * type.item_bytes, std::int64_t{16});
}

Kernel product(const Step& step, const Op& op, std::size_t first, const Hardware& hardware) {
  const Trace& trace = step.trace;
  const TensorType& left = trace.type_of(trace.inputs(op)[first]);
  const TensorType& right = trace.type_of(trace.inputs(op)[first + 1]);
  const double rows = size_from_end(left, 2);
  const double depth = std::max(1.0, size_from_end(left, 1));
  const double columns = right.shape.size() > 1 ? size_from_end(right, 1) : 1;
  // The groups of a grouped product share the rows or the columns of its flat factor.
  const double batch = std::min(size_from_end(left, 3), size_from_end(right, 3));
  const Rate rate = rate_of(left, step.tf32_matmul, hardware);

  double sustained = rate.sustained;
  const std::int64_t alignment = std::min({alignment_of(left), alignment_of(right),
                                           alignment_of(trace.type_of(trace.outputs(op).front()))});
  if (alignment < 16) {
    sustained = std::min(sustained, kMisalignedFlopsPerCycle * hardware.cycles() *
                                        std::sqrt(static_cast<double>(alignment)));
  }
  const double area = batch * round_up(rows, kTile / 2) * round_up(columns, kTile / 2);
  // On average, the last wave of tiles leaves a part of the GPU idle.
  const double idle = hardware.device.multiprocessors * kTile * kTile / 4;
  const double padded =
      2 * (area + (idle / std::max(1.0, depth / kSplitDepth))) * (depth + kTileOverhead);
  const bool is_vector = std::min(rows, columns) < 16;
  return {
      .kind = KernelKind::kMatmul,
      .seconds = std::max(is_vector ? 0 : padded / sustained, traffic_seconds(trace, op, hardware)),
      .ideal_seconds = 2 * batch * rows * columns * depth / rate.peak,
      .uses_blas = true};
}

std::int64_t integer_argument(const Call& call, std::string_view name, std::int64_t otherwise) {
  const Argument* argument = variance::find_argument(call, name);
  return argument != nullptr ? argument->integer : otherwise;
}

Kernel convolution(const Step& step, const Op& op, bool is_backward, const Hardware& hardware) {
  const Trace& trace = step.trace;
  const Call& call = trace.calls[op.call];
  const auto inputs = trace.inputs(op);
  const TensorType& input = trace.type_of(inputs[is_backward ? 1 : 0]);
  const TensorType& weight = trace.type_of(inputs[is_backward ? 2 : 1]);
  const TensorType& output = trace.type_of(is_backward ? inputs[0] : trace.outputs(op).front());
  const int dimensions = static_cast<int>(weight.shape.size());
  const double filter = elements_of(weight) / std::max(1.0, size_from_end(weight, dimensions));
  const double channels = std::max(1.0, size_from_end(weight, dimensions - 1));
  double passes = 1;
  if (const Argument* wanted = variance::find_argument(call, "output_mask");
      wanted != nullptr && wanted->items.size() >= 2) {
    passes = (wanted->items[0].integer != 0 ? 1 : 0) + (wanted->items[1].integer != 0 ? 1 : 0);
  }
  const bool transposed = integer_argument(call, "transposed", 0) != 0;
  const double flops = passes * 2 * elements_of(transposed ? input : output) * filter;
  const Rate rate = rate_of(input, step.tf32_convolution, hardware);
  Kernel kernel{.kind = KernelKind::kConvolution, .ideal_seconds = flops / rate.peak};
  const double traffic = traffic_seconds(trace, op, hardware);
  const bool has_channels_last = innermost_from_end(input) == dimensions - 1;
  if (channels == 1 && integer_argument(call, "groups", 1) > 1) {
    const bool is_slow = has_channels_last && input.item_bytes > 2;
    const double per_cycle = is_slow ? kDepthwiseFloatFlopsPerCycle : kDepthwiseFlopsPerCycle;
    kernel.seconds = std::max(traffic, flops / (per_cycle * hardware.cycles()));
    return kernel;
  }
  const double padded = flops * round_up(channels, 8) / channels;
  kernel.seconds = std::max(traffic, padded / (kConvolutionEfficiency * rate.sustained));
  // The tensor cores want the channels last, so cuDNN transposes other tensors there and back.
  if (!has_channels_last) {
    kernel.seconds += 2 * traffic;
    kernel.workspace = footprint(input) + footprint(output);
  }
  return kernel;
}

double attention_rate(Family family, const TensorType& query, const Hardware& hardware) {
  const double cycles = hardware.cycles();
  if (query.item_bytes > 2) return kEfficientFloatFlopsPerCycle * cycles;
  if (family == Family::kEfficientAttention) return kEfficientFlopsPerCycle * cycles;
  const double width = size_from_end(query, 1);
  const bool is_best = width > kBestHeadWidth / 2 && width <= kBestHeadWidth;
  const double products = hardware.bf16 * hardware.matmul_efficiency;
  const double flash =
      std::min(kFlashFlopsPerCycle * cycles, 0.8 * products) * (is_best ? 1 : kOtherFlashWidths);
  if (family != Family::kCudnnAttention) return flash * width / round_up(width, 32);
  const double cudnn = kCudnnAttentionEfficiency * products * (is_best ? 1 : kOtherCudnnWidths);
  return std::max(flash, cudnn) * width / round_up(width, 64);
}

Kernel attention(const Step& step, const Op& op, Operator what, const Hardware& hardware) {
  const Trace& trace = step.trace;
  const bool is_flex = what.family == Family::kFlexAttention;
  const std::size_t first = what.is_backward && !is_flex ? 1 : 0;
  const TensorType& query = trace.type_of(trace.inputs(op)[first]);
  const TensorType& value = trace.type_of(trace.inputs(op)[first + 2]);
  if (elements_of(query) == 0) return {.kind = KernelKind::kAttention};
  const double queries = size_from_end(query, 2);
  const double keys = size_from_end(value, 2);
  const double heads = size_from_end(query, 3) * size_from_end(query, 4);
  const double per_score = 2 * heads * (size_from_end(query, 1) + size_from_end(value, 1));
  // A block mask has no numbers here. The usual one for a square of scores is causal.
  const bool is_causal =
      is_flex ? queries == keys : integer_argument(trace.calls[op.call], "is_causal", 0) != 0;
  const double key_blocks = round_up(keys, kTile);
  // Loading a block of queries and storing its result take as long as one more block of keys.
  const double visited = (is_causal ? (key_blocks + kTile) / 2 : key_blocks) + kTile;
  // Backward has twice the products, and computes the scores again.
  const double padded =
      (what.is_backward ? 2.5 : 1) * per_score * round_up(queries, kTile) * visited;
  const double useful =
      (what.is_backward ? 2 : 1) * per_score * queries * keys / (is_causal ? 2 : 1);
  return {.kind = KernelKind::kAttention,
          .seconds = std::max(padded / attention_rate(what.family, query, hardware),
                              traffic_seconds(trace, op, hardware)),
          .ideal_seconds = useful / rate_of(query, step.tf32_matmul, hardware).peak,
          // The query's gradient is summed in float32.
          .workspace = what.is_backward ? 4 * elements_of(query) : 0};
}

}  // namespace

std::optional<Kernel> arithmetic_kernel(const Step& step, const Op& op, Operator what,
                                        const Hardware& hardware) {
  const auto takes = [&](std::uint32_t inputs) {
    return op.input_count >= inputs && op.output_count > 0;
  };
  switch (what.family) {
    case Family::kProduct:
      if (takes(2)) return product(step, op, 0, hardware);
      break;
    case Family::kBiasedProduct:
      if (takes(3)) return product(step, op, 1, hardware);
      break;
    case Family::kConvolution:
      if (takes(2)) return convolution(step, op, /*is_backward=*/false, hardware);
      break;
    case Family::kConvolutionBackward:
      if (takes(3)) return convolution(step, op, /*is_backward=*/true, hardware);
      break;
    case Family::kFlashAttention:
    case Family::kCudnnAttention:
    case Family::kEfficientAttention:
    case Family::kFlexAttention:
      if (takes(what.is_backward ? 4 : 3)) return attention(step, op, what, hardware);
      break;
    default:
      break;
  }
  return std::nullopt;
}

}  // namespace shardlens::estimate
