#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "server/analysis/validation/backend.h"
#include "server/analysis/validation/recording.h"
#include "server/analysis/validation/sharding.h"

namespace shardlens::validation {

/// Where something is reported. The trace must outlive it.
struct Place {
  const Trace* trace = nullptr;
  Id frame = kNone;
  Id module = kNone;
  Phase phase = Phase::kSetup;

  /// "train.py:12", or "library code".
  [[nodiscard]] std::string line() const;
};

/// A rank's part of a value at one moment. Its `Dataflow` must outlive it.
struct Piece {
  Probe probe;
  Id storage = kNone;
  Id window = kNone;  ///< Equal for tensors that show the same elements of a storage alike.
  const TensorType* local = nullptr;
  const Sharding* sharding = nullptr;  ///< Null for a plain tensor.
  std::vector<Id> origins;             ///< The nodes that made it what it is.
};

/// An op or a boundary that no other one encloses, or the choice of one of the views that `split`
/// or `unbind` returned: which one a rank goes on with may depend on the rank.
struct Node {
  Id op = kNone;               ///< For a choice, the op that uses the view.
  const Call* call = nullptr;  ///< Null for a choice.
  int choice = 0;
  std::string_view name;  ///< For a collective its kind, whichever operator asked for it.
  bool on_dtensors = false;
  bool parallelizing = false;
  std::vector<Id> inputs;      ///< Windows.
  std::vector<Id> parents;     ///< The nodes that made its inputs.
  std::vector<Piece> outputs;  ///< With what it wrote in place.
  std::string digest;          ///< Of the constants and random numbers that it brings in.

  [[nodiscard]] const Collective* collective() const {
    return call != nullptr && call->collective ? &*call->collective : nullptr;
  }
  [[nodiscard]] bool is(CollectiveKind kind) const {
    return collective() != nullptr && collective()->kind == kind;
  }
  [[nodiscard]] bool is_distributed() const { return on_dtensors || collective() != nullptr; }
  [[nodiscard]] bool is_random() const;
  /// For nodes of different traces that have one name.
  [[nodiscard]] bool has_arguments_of(const Node& other) const;
};

/// An index on a recording: which of its outermost ops made each value.
class Dataflow {
 public:
  explicit Dataflow(Recording recording);
  Dataflow(Dataflow&&) = default;
  Dataflow& operator=(Dataflow&&) = default;

  [[nodiscard]] const Recording& recording() const { return recording_; }
  [[nodiscard]] const Trace& trace() const { return *recording_.trace; }
  [[nodiscard]] int rank() const { return trace().rank; }

  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  [[nodiscard]] Id size() const { return static_cast<Id>(nodes_.size()); }
  [[nodiscard]] const Node& operator[](Id node) const { return nodes_.at(node); }
  [[nodiscard]] std::vector<Id> nodes_in(OpRange ops) const;
  /// `origins` and all that they came from, without the nodes at which to `stop`.
  [[nodiscard]] std::set<Id> ancestors(std::vector<Id> origins,
                                       const std::function<bool(Id)>& stop = {}) const;

  /// False on the meta device, off the mesh, and for subclasses that wrap other tensors.
  [[nodiscard]] bool holds_numbers(Id value) const;
  [[nodiscard]] Piece piece(Moment moment) const;

  [[nodiscard]] const Context& context(Id node) const;
  [[nodiscard]] Place place(Id node) const;
  [[nodiscard]] Place place_of_context(Id context) const;
  /// These texts are equal in all traces for one expression, or for one whole stack.
  [[nodiscard]] const std::string& frame_key(Id frame) const;
  [[nodiscard]] const std::string& stack_key(Id frame) const;
  [[nodiscard]] int depth(Id frame) const;

 private:
  using Window = std::tuple<Id, Id, std::int64_t>;

  void read_shardings();
  void find_unscaled_gradients();
  /// The moment before the last writes that only multiply or divide.
  [[nodiscard]] Moment before_scaling(Moment moment, bool by_clipping) const;
  void add(Id op);
  void add_choice(Id op, Id value);
  void append(Node node, const std::vector<Id>& written);
  [[nodiscard]] Id window_of(Id value) const;
  /// How many nodes had ended when `before` ops had begun.
  [[nodiscard]] Id nodes_before(Id before) const;
  [[nodiscard]] std::vector<Id> origins(Id value, Id node_count) const;

  Recording recording_;
  std::vector<Node> nodes_;
  std::map<Id, Sharding> shardings_;                  ///< By type.
  std::vector<Id> windows_;                           ///< By value.
  std::map<Id, std::vector<Id>> producers_;           ///< By window, in order.
  std::map<Id, std::vector<Id>> writers_;             ///< By storage, in order.
  std::map<Id, int> choices_;                         ///< By window, until it is used.
  std::map<Id, std::string> constant_digests_;        ///< By storage.
  std::map<std::pair<Id, Id>, std::string> digests_;  ///< By value and `before`.
  std::vector<std::string> frame_keys_, stack_keys_;  ///< By frame, from kNone on.
};

using Ranks = std::vector<Dataflow>;

/// Of an op's single-precision products, which TF32 may make coarser on a GPU; else 0.
double gpu_epsilon(const Recording& recording, const Call& call);
Precision precision_of(const Recording& recording, OpRange ops);
Precision precision_of(const Ranks& ranks);

}  // namespace shardlens::validation
