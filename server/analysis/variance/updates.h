#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "server/analysis/variance/axis.h"
#include "server/analysis/variance/store.h"
#include "server/analysis/variance/variance.h"

namespace shardlens::variance {

/// Follows parameters and their gradients to the end of the run, on one axis. Equal weights alone
/// prove nothing, since shards from one seed are equal too: a parameter counts as a replica once
/// its gradient was the same on all ranks. It refers to all its arguments.
class Updates {
 public:
  Updates(const Trace& trace, const Axis& axis, const Store& store);

  /// Call it before each op, and at the end.
  void catch_up(Id op);
  /// Call it after each local op.
  void note_op(Id op);
  /// Autograd has delivered the gradient of a parameter.
  void note_delivery(const Gradient& gradient);
  /// At the end: `kUpdateDiffers` and `kEqualGradientsReduced`.
  [[nodiscard]] std::vector<Contradiction> contradictions() const;

 private:
  struct Parameter {
    Id value = kNone;
    bool is_replica = false;
    Id spoiled_at = kNone;  ///< The op that last made its gradient differ again.
  };
  struct HeldGradient {
    Id value = kNone;
    std::size_t parameter = 0;
  };

  void look_at(const HeldGradient& gradient, Id op);

  const Trace& trace_;
  const Axis& axis_;
  const Store& store_;
  std::vector<Parameter> parameters_;
  std::map<std::pair<Id, std::string_view>, std::size_t> by_name_;
  std::multimap<Id, HeldGradient> gradients_;  ///< By storage.
  std::size_t next_role_ = 0;
  int equal_deliveries_ = 0;
  int other_deliveries_ = 0;
  Id first_reduction_ = kNone;  ///< Of gradients, by DDP or FSDP.
};

}  // namespace shardlens::variance
