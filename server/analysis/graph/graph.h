#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/trace/trace.h"

/// One training step of a trace as a data-flow graph. Recorded and exported traces give the same
/// model, so one printer and one set of passes serve both.
namespace shardlens::graph {

enum class Level : std::uint8_t { kDTensor, kLocal };
enum class Part : std::uint8_t { kJoint, kForward, kBackward };
enum class Pass : std::uint8_t { kNone, kBucket, kPrefetch };

/// An edge. Values of the trace that are the same tensor in all but identity share one.
struct Tensor {
  Id type = kNone;      ///< As shown at the graph's level.
  Id placed = kNone;    ///< At local level, the type of the DTensor that it is a shard of, if any.
  Id storage = kNone;   ///< In the trace.
  Id producer = kNone;  ///< A node; kNone for an input of the graph.
  Id layer = kNone;     ///< The numbered module (`blocks.3`) in which `name` is unique, if any.
  std::string name;
};

struct Node {
  enum class Kind : std::uint8_t {
    kOp,
    kImplicit,   ///< A redistribution that the next op needed of an operand.
    kAlias,      ///< A view that no operator made.
    kMachinery,  ///< At DTensor level, a collective of FSDP or DDP with the copies around it.
    kBucket,     ///< Collectives that a pass merged.
  };

  Kind kind = Kind::kOp;
  Id op = kNone;            ///< In the trace. For an alias, the op that first uses it.
  Id context = kNone;       ///< Where it ran.
  Id place = kNone;         ///< The context that it is listed under: another once a pass moved it.
  std::vector<Id> inputs;   ///< Tensors; for `kOp`, in the positions that the call refers to.
  std::vector<Id> outputs;  ///< The tensors that it defines.
  std::vector<Id> writes;   ///< The inputs that it changes in place.
  std::vector<Id> collectives;  ///< The trace's collective ops that it is or encloses.
  bool prefetched = false;
};

/// An input or output of the graph, or a tensor saved for backward.
struct Port {
  Id tensor = kNone;
  std::optional<Role::Kind> role;
  std::string name;        ///< "blocks.0.norm.weight.grad"; empty when the tensor's name says it.
  std::int64_t bytes = 0;  ///< Of a saved tensor, the memory it keeps; a storage counts once.
  bool is_view = false;    ///< A saved tensor in memory that is kept anyway.
};

struct Graph {
  std::shared_ptr<const Trace> trace;
  Level level = Level::kDTensor;
  std::string name;  ///< Of a subgraph, such as FlexAttention's mask; else empty.
  std::vector<Tensor> tensors;
  std::vector<Node> nodes;  ///< In the order in which they run.
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Port> saved;  ///< What forward computes and backward reads.
  int dead_nodes = 0;       ///< How many were dropped.
  bool has_backward = false;

  [[nodiscard]] const Call& call_of(const Node& node) const {
    return trace->calls[trace->ops[node.op].call];
  }
  [[nodiscard]] Phase phase_of(const Node& node) const {
    return trace->contexts[node.context].phase;
  }
  [[nodiscard]] const Collective& collective(Id op) const {
    return *trace->calls[trace->ops[op].call].collective;
  }
  /// Whether FSDP or DDP runs it, and not the model's code.
  [[nodiscard]] bool is_machinery(const Node& node) const {
    const std::string& agent = trace->contexts[node.context].agent;
    return agent == "fsdp" || agent == "ddp";
  }
  /// The full size of a node's collectives.
  [[nodiscard]] std::int64_t bytes_of(const Node& node) const;
  /// Unique in the graph: "blocks.3.normed".
  [[nodiscard]] std::string qualified_name(Id tensor) const;
  /// Sets every tensor's `producer`, after nodes were removed or moved.
  void relink();
};

/// The first training step of a recorded trace, or the graph of an exported one: named, and without
/// dead nodes. It is empty when the trace has no forward or backward op.
Graph build_graph(const std::shared_ptr<const Trace>& trace, Level level, Part part);

/// The graphs that an exported graph's higher-order ops call.
std::vector<Graph> build_subgraphs(const std::shared_ptr<const Trace>& trace);

}  // namespace shardlens::graph
