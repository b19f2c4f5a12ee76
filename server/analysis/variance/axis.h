#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "server/analysis/variance/state.h"
#include "server/trace/trace.h"

namespace shardlens::variance {

/// A group of ranks whose tensors are compared, and how the other groups of a trace lie to it.
class Axis {
 public:
  enum class Relation : std::uint8_t {
    kEqual,
    kEncloses,  ///< The other group has all of the axis's ranks, and more.
    kInside,    ///< It has some of them, and no others.
    kCrosses,   ///< It shares only this rank, as another axis of a mesh does.
    kOverlaps,
  };

  Axis(const Trace& trace, Group group);

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] int size() const { return static_cast<int>(group_.ranks.size()); }
  [[nodiscard]] Relation relation(Id group) const;
  /// Whether no smaller group lies inside it.
  [[nodiscard]] bool innermost() const;

  /// A DTensor's placement on this very axis; null when its mesh has no such axis.
  [[nodiscard]] const Placement* placement(const TensorType& type) const;
  /// What a DTensor's placements say about its shard; nothing when its mesh lies elsewhere.
  [[nodiscard]] std::optional<State> declared(const TensorType& type) const;

 private:
  const Trace& trace_;
  Group group_;
  std::vector<Relation> relations_;
};

/// The groups of a trace that have several ranks and matter: those that a DTensor lies on, that
/// reduce something, or that hold no smaller group.
std::vector<Axis> axes_of(const Trace& trace);

}  // namespace shardlens::variance
