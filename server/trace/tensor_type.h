#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardlens {

/// An index into one of a trace's tables. Ids of different traces are unrelated.
using Id = std::int32_t;
inline constexpr Id kNone = -1;

/// A process group.
struct Group {
  std::string name;        ///< Its mesh axis, else "world", else empty.
  std::vector<int> ranks;  ///< Global ranks in the group's order.
  std::string key;         ///< With `ranks`, its identity across traces.
  bool connected = false;  ///< Its NCCL communicator exists before its first call.
  std::string label;  ///< What the configuration or the script calls a group that no mesh names.
};

/// A device mesh, as the traced rank sees it. The vectors have one entry for each axis.
struct Mesh {
  std::string device;  ///< What the script asked for, such as "cuda".
  /// Unnamed axes are called "dim0", "dim1" and so on; a single one of all ranks is "world".
  std::vector<std::string> names;
  std::vector<int> shape;
  std::vector<int> coordinate;  ///< Empty when this rank is not in the mesh.
  std::vector<Id> groups;       ///< Empty when this rank is not in the mesh.
};

/// How a DTensor lies on one mesh axis.
struct Placement {
  enum class Kind : std::uint8_t { kReplicate, kShard, kPartial };

  Kind kind = Kind::kReplicate;
  int dim = 0;           ///< Of a shard.
  int split_factor = 1;  ///< Above 1 for a strided shard.
  std::string reduce;    ///< Of a partial value: "sum", "avg", "max", "norm"...
  std::string text;      ///< As PyTorch prints it: "R", "S(1)", "P(sum)", "_S(0, 4)".

  bool operator==(const Placement&) const = default;
};

/// The type of a tensor. For a DTensor the shape is the global one.
struct TensorType {
  std::string dtype;  ///< PyTorch's short name: "f32", "bf16", "i64", "b8".
  int item_bytes = 0;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  /// Empty, or for each dimension its symbol ("s0") or "". Only exported graphs have symbols.
  std::vector<std::string> symbols;
  Id mesh = kNone;                    ///< kNone for a plain tensor.
  std::vector<Placement> placements;  ///< One for each axis of the mesh.

  [[nodiscard]] bool is_dtensor() const { return mesh != kNone; }
  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] std::int64_t bytes() const { return elements() * item_bytes; }
};

}  // namespace shardlens
