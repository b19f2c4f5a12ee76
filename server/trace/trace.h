#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/source_range.h"
#include "server/trace/call.h"
#include "server/trace/fact.h"
#include "server/trace/tensor_type.h"

namespace shardlens {

/// A file of the user's code, with the text that ran (UTF-8, no byte-order mark).
struct SourceFile {
  std::string path;
  std::string text;
};

struct SourceRange {
  Id file = kNone;
  TextRange range;
};

/// One frame of the user's code, and through `caller` its whole stack. Libraries have no frames.
struct Frame {
  Id range = kNone;  ///< The expression being evaluated.
  std::string function;
  Id caller = kNone;
};

/// An `nn.Module` instance.
struct Module {
  std::string path;  ///< From its root, "blocks.0.attention"; empty for a root.
  std::string class_name;
  Id parent = kNone;
  Id forward = kNone;  ///< The range of its `def forward` line, when that is the user's code.
};

/// A `torch.fx.traceback.annotate` or `record_function` block.
struct Region {
  std::string name;
  std::string kind;  ///< "annotate" or "record_function".
  Id parent = kNone;
};

enum class Phase : std::uint8_t { kSetup, kForward, kBackward, kOptimizer };

/// Where and when something ran. A backward op has the frame, module and region of the forward op
/// that caused it, unless the user's own backward code ran it.
struct Context {
  Id frame = kNone;
  Id module = kNone;
  Id region = kNone;
  Phase phase = Phase::kSetup;
  int step = 0;            ///< How many training steps had ended.
  std::string agent;       ///< The machinery at work, such as "fsdp"; empty for the model's code.
  bool recompute = false;  ///< Activation checkpointing runs forward code again.
  int stream = 0;          ///< The CUDA stream that is current; 0 is the default one.
};

/// The memory under tensors. Values with the same storage are views of each other.
struct Storage {
  std::int64_t bytes = 0;  ///< When it was first seen.
  Id before = 0;           ///< How many ops had begun by then.
  bool on_host = false;    ///< Known to be no GPU memory. Without GPUs, every storage is.
};

/// A storage was resized, or freed (0 bytes).
struct StorageChange {
  Id storage = kNone;
  std::int64_t bytes = 0;
  Id before = 0;
};

/// A tensor. An in-place op changes a value and makes no new one. A value with no producer is a
/// constant, a new view of a known storage, or a DTensor that a library built around `local`.
struct Value {
  Id type = kNone;
  Id storage = kNone;       ///< For a DTensor, that of its local tensor.
  std::int64_t offset = 0;  ///< In elements.
  Id local = kNone;         ///< For a DTensor, this rank's shard.
  Id producer = kNone;      ///< The first op to list it as an output without having it as an input.
  Id before = 0;            ///< How many ops had begun when it was first seen.
  bool made_up = false;     ///< Its numbers are made up.
  bool meta = false;        ///< It is on the meta device and takes no memory.
};

/// One call of an operator. An op on DTensors, or a boundary, encloses the local ops that carry it
/// out: ops stand in the order in which they began, and op `i` encloses those in (`i`, `end`).
struct Op {
  Id call = kNone;
  Id context = kNone;
  Id parent = kNone;
  Id end = 0;
  Id origin = kNone;  ///< For a backward op, the outermost forward op that it differentiates.
  std::uint32_t first_input = 0, input_count = 0;    ///< In `Trace::operands`.
  std::uint32_t first_output = 0, output_count = 0;  ///< In `Trace::operands`.
  bool compound = false;                             ///< DTensor level; else local level.
  bool failed = false;                               ///< It raised, or the run ended inside it.
};

/// The script waited for a collective.
struct Wait {
  Id op = kNone;
  int source = -1;  ///< For a `recv`, the rank that sent.
  Id before = 0;
};

/// The collectives among these ops were started as one, as by `batch_isend_irecv`.
struct Batch {
  Id first = kNone;
  Id last = kNone;
};

/// What an expression, a parameter or an assignment target of the user's code held, once.
struct Sighting {
  enum class Subject : std::uint8_t { kValue, kModule, kMesh };

  Id range = kNone;
  Id context = kNone;  ///< Its frame is the caller of the function that holds `range`.
  Subject subject = Subject::kValue;
  Id id = kNone;
  std::string label;  ///< Its place inside a container, "[0]" or "['mask']"; else empty.
  Id before = 0;
};

/// Autograd delivered `gradient` for `value`.
struct Gradient {
  Id value = kNone;
  Id gradient = kNone;
  Id before = 0;
};

/// What a value is to the training step. A gradient or a state has the name of its parameter.
struct Role {
  enum class Kind : std::uint8_t {
    kParameter,
    kBuffer,
    kGradient,  ///< A parameter's `.grad` when a backward pass ended.
    kOptimizerState,
    kInput,
    kOutput,
    kLoss,  ///< A root of a backward pass.
    kTangent,
    kSaved,  ///< Kept for backward by a partitioned graph.
  };

  Id value = kNone;
  Kind kind = Kind::kParameter;
  std::string name;
  Id module = kNone;
  Id before = 0;
};

/// A fingerprint by which ranks can compare a value that no op computed from other tensors.
struct Digest {
  Id value = kNone;
  std::string hash;
  bool of_random_state = false;  ///< Of the generator that drew it; else of its real numbers.
  Id before = 0;
};

/// Everything that one run of a script on one rank showed. Every id in it is valid: the reader
/// refuses a record that refers to something unknown. It is immutable once shared.
struct Trace {
  int rank = 0;
  int world_size = 1;
  std::string torch_version;

  std::vector<SourceFile> files;
  std::vector<SourceRange> ranges;
  std::vector<Frame> frames;
  std::vector<Module> modules;
  std::vector<Region> regions;
  std::vector<Context> contexts;
  std::vector<Group> groups;
  std::vector<Mesh> meshes;
  std::vector<TensorType> types;
  std::vector<Call> calls;
  std::vector<Storage> storages;
  std::vector<StorageChange> storage_changes;
  std::vector<Value> values;
  std::vector<Op> ops;
  std::vector<Id> operands;
  std::vector<Wait> waits;
  std::vector<Batch> batches;
  std::vector<Sighting> sightings;
  std::vector<Gradient> gradients;
  std::vector<Role> roles;
  std::vector<Digest> digests;
  std::vector<Fact> facts;

  enum class Ending : std::uint8_t {
    kNotYet,    ///< Still running, or killed.
    kFinished,  ///< The script reached its end, or exited with status 0.
    kRaised,    ///< The script's own failure; an "exception" fact tells more.
    kStopped,   ///< Cut short by a limit of shardlens; a "limit" fact tells more.
  };
  Ending ending = Ending::kNotYet;

  [[nodiscard]] std::span<const Id> inputs(const Op& op) const {
    return {operands.data() + op.first_input, op.input_count};
  }
  [[nodiscard]] std::span<const Id> outputs(const Op& op) const {
    return {operands.data() + op.first_output, op.output_count};
  }
  [[nodiscard]] const TensorType& type_of(Id value) const { return types[values[value].type]; }
  /// The expression that a frame was evaluating; no file for kNone.
  [[nodiscard]] Location location_of_frame(Id frame) const;
  [[nodiscard]] Location location_of_range(Id range) const;
  [[nodiscard]] Location location_of(const Op& op) const {
    return location_of_frame(contexts[op.context].frame);
  }
  /// Whether the op's expression, or a call that led to it, lies in `code`.
  [[nodiscard]] bool runs_within(const Op& op, const Location& code) const;
  [[nodiscard]] bool has_fact(std::string_view kind) const;
  /// The script traces its own step. Its graph is then recorded as it runs, and not exported.
  [[nodiscard]] bool traces_itself() const { return has_fact("traces_itself"); }
};

}  // namespace shardlens
