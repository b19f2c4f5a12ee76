#include "server/analysis/estimate/memory_kernels.h"

#include <algorithm>
#include <limits>
#include <span>

#include "server/analysis/estimate/layout.h"

namespace shardlens::estimate {
namespace {

/// Without vector loads a kernel computes each element's address, which takes longer than to move
/// a small element. These are elements for each cycle of a multiprocessor.
constexpr double kIndexedElementsPerCycle = 1.55;
/// Likewise where it converts its operands as it loads them.
constexpr double kCastElementsPerCycle = 1.25;
/// Where neighbouring threads read far apart, each element costs a whole sector of the cache.
constexpr double kTransposedElementsPerCycle = 0.65;
constexpr double kSectorBytes = 32;
constexpr double kCacheBytes = 40e6;
/// A row of at most so many elements stays in a warp's registers. A longer one is read again.
constexpr double kShortRow = 1024;
constexpr double kUnlimited = std::numeric_limits<double>::infinity();
constexpr double kStreamingEfficiency = 0.88;  ///< Of the memory's bandwidth.

/// The share of the memory's bandwidth at which a family moves the bytes that it must move. A
/// kernel that passes over its operands several times has less.
double bandwidth_share(Family family, double row) {
  const bool is_short = row <= kShortRow;
  switch (family) {
    case Family::kFill:
    case Family::kPointwise:
    case Family::kCopy:
    case Family::kRandom:
      return kStreamingEfficiency;
    case Family::kForeach:
    case Family::kJoin:
    case Family::kPack:
      return 0.8;
    case Family::kReduction:
      return 0.7;
    case Family::kSoftmax:
      return is_short ? 0.8 : 0.44;
    case Family::kLogSoftmaxBackward:
      return is_short ? 0.8 : 0.64;
    case Family::kSoftmaxBackward:  // It first multiplies its two operands, in a kernel of its own.
      return is_short ? 0.42 : 0.37;
    case Family::kNorm:
    case Family::kGather:
      return 0.6;
    case Family::kNormBackward:
    case Family::kScatter:
    case Family::kWindow:
      return 0.4;
    case Family::kSort:
    case Family::kSelection:
      return 0.1;
    default:
      return 0.7;
  }
}

KernelKind kind_of(Family family) {
  switch (family) {
    case Family::kFill:
    case Family::kPointwise:
    case Family::kCopy:
    case Family::kRandom:
    case Family::kForeach:
      return KernelKind::kElementwise;
    case Family::kJoin:
    case Family::kPack:
    case Family::kGather:
    case Family::kScatter:
      return KernelKind::kStrided;
    case Family::kReduction:
    case Family::kSoftmax:
    case Family::kSoftmaxBackward:
    case Family::kLogSoftmaxBackward:
    case Family::kNorm:
    case Family::kNormBackward:
    case Family::kWindow:
    case Family::kSort:
    case Family::kSelection:
      return KernelKind::kReduction;
    default:
      return KernelKind::kUnknown;
  }
}

/// Whether a kernel that walks along `result` jumps through `operand`.
bool is_transposed(const TensorType& operand, const TensorType& result) {
  const int along = innermost_from_end(result);
  const double jump = static_cast<double>(stride_from_end(operand, along)) * operand.item_bytes;
  return size_from_end(operand, along) > 1 && jump >= kSectorBytes;
}

/// What a kernel fetches of a transposed operand. It uses one element of each sector, and comes
/// back for the next only when it has passed the dimensions in between; the cache may have lost it
/// by then.
double transposed_traffic(const TensorType& operand, const TensorType& result) {
  const int along = innermost_from_end(result);
  const auto between = static_cast<double>(stride_from_end(result, innermost_from_end(operand)));
  const double jump = static_cast<double>(stride_from_end(operand, along)) * operand.item_bytes;
  return between * kSectorBytes < kCacheBytes
             ? footprint(operand)
             : elements_of(result) * std::min(jump, 2 * kSectorBytes);
}

/// The least time of an elementwise kernel that cannot use vector loads; 0 for one that can.
double strided_seconds(const Trace& trace, std::span<const Access> accesses, Family family,
                       const Hardware& hardware) {
  const TensorType& result = trace.type_of(accesses.back().value);
  double per_cycle = family == Family::kRandom ? kIndexedElementsPerCycle : kUnlimited;
  double traffic = 0;
  for (const Access& access : accesses) {
    const TensorType& type = trace.type_of(access.value);
    if (elements_of(type) <= 1) continue;
    const bool jumps = !access.writes && is_transposed(type, result);
    traffic += jumps ? transposed_traffic(type, result) : access.bytes;
    const bool is_mask = type.dtype == "b8" || result.dtype == "b8";
    if (jumps) {
      per_cycle = std::min(per_cycle, kTransposedElementsPerCycle);
    } else if (family != Family::kJoin && type.item_bytes != result.item_bytes && !is_mask) {
      per_cycle = std::min(per_cycle, kCastElementsPerCycle);
    } else if (family == Family::kJoin ? !is_contiguous(type) : !are_laid_out_alike(type, result)) {
      per_cycle = std::min(per_cycle, kIndexedElementsPerCycle);
    }
  }
  if (per_cycle == kUnlimited) return 0;
  return std::max(elements_of(result) / (per_cycle * hardware.cycles()),
                  traffic / (kStreamingEfficiency * hardware.memory_bandwidth));
}

bool needs_contiguous_inputs(Family family) {
  return family == Family::kSoftmax || family == Family::kSoftmaxBackward ||
         family == Family::kLogSoftmaxBackward;
}

}  // namespace

std::vector<Access> accesses_of(const Trace& trace, const Op& op, Family family) {
  const std::vector<int>& written = trace.calls[op.call].writes;
  const auto inputs = trace.inputs(op);
  const auto bytes_of = [&](Id value) { return footprint(trace.type_of(value)); };
  const bool overwrites = family == Family::kCopy || family == Family::kJoin ||
                          family == Family::kPack || family == Family::kFill;
  double results = 0;
  for (const Id output : trace.outputs(op)) results += bytes_of(output);

  std::vector<Access> accesses;
  double read = 0;  // Of the inputs that are not written.
  for (int position = 0; position < std::ssize(inputs) && family != Family::kFill; ++position) {
    const bool is_written = std::ranges::binary_search(written, position);
    if (is_written && (overwrites || family == Family::kScatter)) continue;
    const double bytes = bytes_of(inputs[position]);
    accesses.push_back(
        {inputs[position], family == Family::kGather ? std::min(bytes, results) : bytes});
    read += is_written ? 0 : bytes;
  }
  for (const int position : written) {
    const bool is_partial = family == Family::kPack || family == Family::kScatter;
    const double bytes = bytes_of(inputs[position]);
    accesses.push_back({inputs[position], is_partial ? std::min(bytes, read) : bytes, true});
  }
  for (const Id output : trace.outputs(op)) {
    const Id storage = trace.values[output].storage;
    const auto is_updated = [&](int position) {
      return trace.values[inputs[position]].storage == storage;
    };
    if (std::ranges::none_of(written, is_updated)) {
      accesses.push_back({output, bytes_of(output), true});
    }
  }
  return accesses;
}

Kernel memory_kernel(const Trace& trace, const Op& op, Family family, const Hardware& hardware) {
  Kernel kernel{.kind = kind_of(family)};
  const std::vector<Access> accesses = accesses_of(trace, op, family);
  if (accesses.empty()) return kernel;
  double bytes = 0;
  for (const Access& access : accesses) bytes += access.bytes;
  const TensorType& result = trace.type_of(accesses.back().value);
  kernel.seconds =
      bytes / (bandwidth_share(family, size_from_end(result, 1)) * hardware.memory_bandwidth);

  if (family == Family::kPointwise || family == Family::kCopy || family == Family::kRandom ||
      family == Family::kJoin) {
    if (const double seconds = strided_seconds(trace, accesses, family, hardware); seconds > 0) {
      kernel.kind = KernelKind::kStrided;
      kernel.seconds = std::max(kernel.seconds, seconds);
    }
  }
  if (family == Family::kSoftmaxBackward) kernel.workspace = footprint(result);
  for (const Id input : trace.inputs(op)) {
    const TensorType& type = trace.type_of(input);
    if (!needs_contiguous_inputs(family) || is_contiguous(type)) continue;
    kernel.seconds += elements_of(type) / (kIndexedElementsPerCycle * hardware.cycles());
    kernel.workspace += elements_of(type) * type.item_bytes;
  }
  kernel.blocks_host = family == Family::kSelection;
  return kernel;
}

}  // namespace shardlens::estimate
