#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/trace/tensor_type.h"

namespace shardlens {

/// One argument of an operator, with its tensors left as holes.
struct Argument {
  enum class Kind : std::uint8_t {
    kNull,
    kBool,     ///< `integer` is 0 or 1.
    kInteger,  ///< `integer`.
    kFloat,    ///< `real`.
    kString,   ///< `text`.
    kList,     ///< `items`.
    kTensor,   ///< `integer` is a position in the op's inputs.
    kGroup,    ///< `integer` is a group's id.
    kNamed,    ///< `text` spells a dtype, device, layout, memory format, reduction or object.
  };

  Kind kind = Kind::kNull;
  std::string name;  ///< The parameter's name in the operator's schema; empty inside a list.
  bool keyword = false;
  std::int64_t integer = 0;
  double real = 0;
  std::string text;
  std::vector<Argument> items;

  bool operator==(const Argument&) const = default;
};

enum class CollectiveKind : std::uint8_t {
  kAllGather,
  kAllReduce,
  kReduceScatter,
  kAllToAll,
  kBroadcast,
  kScatter,
  kGather,
  kReduce,
  kSend,
  kRecv,
  kBarrier,
};

/// What a call communicates. It sends the inputs in `sends`; what it receives lands in the inputs
/// that the call `writes`, or, when there are none, in the op's outputs.
struct Collective {
  CollectiveKind kind = CollectiveKind::kBarrier;
  Id group = kNone;
  std::int64_t bytes = 0;  ///< The full (gathered) size of one call.
  std::string dtype;
  std::string reduce;  ///< "sum", "avg"...; empty when nothing is reduced.
  int peer = -1;       ///< The global rank of the root or of the other side, if there is one.
  std::vector<int> sends;
  bool nccl = false;     ///< Else Gloo, or another backend that works from the host.
  std::int64_t tag = 0;  ///< Of a message, as the script gave it.
  /// Of an all-to-all, the bytes for each member and from each; empty if they are not known.
  std::vector<std::int64_t> sent, received;
};

/// An operator with all its arguments but the tensors. Repeated layers share their calls.
struct Call {
  enum class Kind : std::uint8_t {
    kCompute,
    kView,        ///< The outputs alias the first input.
    kFactory,     ///< The result does not depend on any input's values: zeros, empty_like, fill_.
    kRandom,      ///< Draws from a random generator.
    kCollective,  ///< `collective` is set.
    kWait,        ///< Waits for a collective; the output is the input.
    kBoundary,    ///< No operator but a DTensor API; docs/protocol.md lists them.
    kRead,        ///< Python reads the input's values: item(), bool(), tolist(), numpy().
  };

  std::string name;  ///< "aten.mm.default", "dtensor.redistribute".
  Kind kind = Kind::kCompute;
  std::vector<Argument> arguments;  ///< Those that were passed: positional ones, then keywords.
  std::vector<int> writes;          ///< Positions in the op's inputs that change in place.
  std::optional<Collective> collective;
};

}  // namespace shardlens
