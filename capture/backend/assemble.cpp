#include "backend/assemble.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "backend/exchange.h"

namespace shardlens::backend {
namespace {

/// Replicas usually agree to the bit, but kernels that sum in no fixed order need this much room.
constexpr Precision kReplicaPrecision{.terms = 4096};

at::Tensor join_shards(const Axis& axis, std::vector<at::Tensor> shards) {
  // A rank that gets nothing of an uneven split may hold an empty tensor of any shape.
  if (std::ranges::any_of(shards, [](const at::Tensor& shard) { return shard.numel() > 0; })) {
    std::erase_if(shards, [](const at::Tensor& shard) { return shard.numel() == 0; });
  }
  if (axis.split_factor == 1) return at::cat(shards, axis.dim);
  std::vector<at::Tensor> strips;
  for (std::int64_t strip = 0; strip < axis.split_factor; ++strip) {
    for (const at::Tensor& shard : shards) {
      const std::int64_t length = shard.size(axis.dim) / axis.split_factor;
      TORCH_CHECK(length * axis.split_factor == shards.front().size(axis.dim),
                  "a strided shard is uneven");
      strips.push_back(shard.narrow(axis.dim, strip * length, length));
    }
  }
  return at::cat(strips, axis.dim);
}

class Assembler {
 public:
  Assembler(const std::vector<Axis>& axes, const std::vector<at::Tensor>& pieces)
      : axes_(axes), pieces_(pieces) {}

  Assembled run() && {
    result_.value = join(0, 0, static_cast<std::int64_t>(pieces_.size()));
    return std::move(result_);
  }

 private:
  /// Joins the `count` pieces from `first`, which differ only on the axes from `axis_index` on.
  at::Tensor join(std::size_t axis_index, std::int64_t first, std::int64_t count) {
    if (axis_index == axes_.size()) return pieces_.at(first);
    const Axis& axis = axes_[axis_index];
    const std::int64_t step = count / axis.size;
    std::vector<at::Tensor> parts;
    for (std::int64_t i = 0; i < axis.size; ++i) {
      parts.push_back(join(axis_index + 1, first + i * step, step));
    }
    if (parts.size() == 1) return parts.front();
    if (axis.kind == Axis::Kind::kShard) return join_shards(axis, std::move(parts));
    if (axis.kind == Axis::Kind::kPartial) return join_terms(axis, parts);
    for (std::int64_t i = 1; i < axis.size && !result_.unequal; ++i) {
      Comparison comparison = compare(parts[i], parts[0], kReplicaPrecision);
      result_.replica_error = std::max(result_.replica_error, comparison.error);
      if (comparison.outcome != Comparison::Outcome::kDiffers) continue;
      result_.unequal = UnequalReplicas{static_cast<std::int64_t>(axis_index), first + i * step,
                                        first, std::move(comparison)};
    }
    return parts.front();
  }

  at::Tensor join_terms(const Axis& axis, const std::vector<at::Tensor>& terms) {
    const at::Tensor stacked = at::stack(terms);
    if (axis.reduce == "norm") return stacked.norm(axis.order, c10::IntArrayRef{0});
    at::Tensor total = reduce(terms, axis.reduce);
    if (axis.reduce != "sum" || !total.is_floating_point()) return total;
    if (const double norm = norm_of(total); norm > 0) {
      result_.cancellation = std::max(result_.cancellation, norm_of(stacked) / norm);
    }
    return total;
  }

  const std::vector<Axis>& axes_;
  const std::vector<at::Tensor>& pieces_;
  Assembled result_;
};

}  // namespace

Axis read_axis(Message& message) {
  return {static_cast<Axis::Kind>(message.integer()),
          message.integer(),
          message.integer(),
          message.integer(),
          message.text(),
          message.real()};
}

Assembled assemble(const std::vector<Axis>& axes, const std::vector<at::Tensor>& pieces) {
  return Assembler(axes, pieces).run();
}

}  // namespace shardlens::backend
