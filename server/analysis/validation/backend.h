#pragma once

#include <compare>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "server/analysis/validation/recording.h"
#include "server/analysis/validation/sharding.h"

namespace shardlens::validation {

/// A comparison cannot be made. `what()` says why, as a clause for the summary. It is never thrown
/// for a fault of shardlens.
class Incomparable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// How the script is run.
enum class RunKind : std::uint8_t {
  kPlain,  ///< With dropout off.
  kWithDropout,
  kExported,  ///< Up to its first backward pass, and then the model's exported graphs.
  kAlone,     ///< On one rank, with its meshes rewritten to ones.
};

/// The ranks, in their order.
using Run = std::vector<Recording>;

/// Shows a rank's part of a value while a program runs.
struct Probe {
  int program = 0;
  Id before = 0;
  Id value = kNone;
  Id mask = kNone;  ///< Where this value is true, zeros are shown.

  auto operator<=>(const Probe&) const = default;
};

/// A tensor that the backend holds, or can compute from those that it holds.
struct Numbers {
  enum class Kind : std::uint8_t {
    kKept,       ///< Tensor `index` of `batch`.
    kAssembled,  ///< The whole of the `parts`, which lie on the `axes`.
    kSum,        ///< Of the `parts` times their `weights`, in single precision or better.
    /// The elements of the `parts`, sorted by those of the `keys` and then by themselves. Both are
    /// first filled up with zeros to the `shape`.
    kOrdered,
  };

  Kind kind = Kind::kKept;
  Shape shape;
  int batch = 0;
  int index = 0;
  std::vector<Numbers> parts;
  std::vector<Axis> axes;
  std::vector<double> weights;
  std::vector<Numbers> keys;
};

/// Takes the place of an op's result in the script on one rank, whatever its shape.
struct GivenResult {
  std::string operation;
  Id frame = kNone;
  int occurrence = 0;  ///< Among the outermost local ops with that operation and frame.
  int output = 0;
  Numbers numbers;
};

/// Is written into a storage of the script on one rank, when `before` ops have begun.
struct GivenMemory {
  Id before = 0;
  Id storage = kNone;
  std::int64_t offset = 0;
  Shape strides;
  Numbers numbers;
};

/// Its ids are those of an earlier run of the script on one rank, which was given nothing.
struct Given {
  std::vector<GivenResult> results;
  std::vector<GivenMemory> memories;
};

/// How a value was computed, as far as that bounds its rounding error.
struct Precision {
  double epsilon = 0;      ///< Of the coarsest arithmetic.
  std::int64_t terms = 1;  ///< No sum is longer.

  /// Than single precision.
  [[nodiscard]] bool is_coarse() const { return epsilon > std::numeric_limits<float>::epsilon(); }
};

/// How far a value is from the expected one. Errors are relative, in the Euclidean norm.
struct Comparison {
  enum class Outcome : std::uint8_t {
    kAgrees,
    kDiffers,
    kUndecided,  ///< Rounding is of the size of the value, or nothing in it is finite.
  };

  Outcome outcome = Outcome::kAgrees;
  double error = 0;
  double tolerance = 0;
  Shape element;  ///< The one that is furthest off.
  double found = 0;
  double expected = 0;
  double factor = 0;  ///< Not 0 when the whole value is that multiple of the expected one.

  [[nodiscard]] bool differs() const { return outcome == Outcome::kDiffers; }
};

/// One op on DTensors, or one boundary, on all the ranks of its mesh. It is measured while the
/// programs run, so that its operands need not be kept.
struct Check {
  struct Operand {
    std::vector<Axis> axes;
    std::vector<Probe> probes;  ///< In the mesh's order.
    /// What an output must equal: a position in the inputs (after the call, which may write to
    /// them) followed by the call's results. With -1, only its replicas are compared.
    int source = -1;
    bool declared = true;  ///< False for an input that nobody declared equal on all ranks.
  };

  int program = 0;
  Id call = kNone;  ///< In that program's trace; none for a boundary.
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  double epsilon = 0;  ///< Of arithmetic coarser than the dtypes tell, such as TF32.
};

/// What the backend found for a `Check`.
struct Measurement {
  struct UnequalReplicas {
    int axis = 0;
    int piece = 0;  ///< Holds what the comparison found.
    int first = 0;  ///< Holds what it expected.
    Comparison comparison;
  };
  enum class Obstacle : std::uint8_t {
    kNone,
    kUndeclaredDiffers,
    kUndecided,
    kOtherShape,  ///< The op gives one on full tensors.
    kRefused,     ///< The operator raised `refusal` on full tensors.
  };

  int replicated_values = 0;
  double replica_error = 0;
  std::optional<UnequalReplicas> unequal;
  std::optional<Comparison> result;  ///< Of the worst output.
  int operand = -1;  ///< The one that failed, as a position in the inputs followed by the outputs.
  Obstacle obstacle = Obstacle::kNone;
  std::string refusal;
};

struct Execution {
  enum class Mode : std::uint8_t {
    kPlain,
    kDisturbed,  ///< In lockstep, with errors of the size of rounding.
    kCudaGraph,  ///< Captured and replayed.
  };

  std::vector<int> programs;  ///< Of all ranks in their order, or of one reference.
  Mode mode = Mode::kPlain;
  std::vector<Probe> kept;
  std::vector<Check> checks;
};

struct Executed {
  int batch = 0;                          ///< Holds the `kept` values, in their order.
  std::vector<Measurement> measurements;  ///< One for each check.
  std::int64_t operations = 0;
  std::int64_t peak_bytes = 0;  ///< On one rank.
};

struct Magnitude {
  double norm = 0;  ///< Of the finite elements.
  double largest = 0;
};

/// Where the unsharded form of a module comes from.
enum class ReferenceKind : std::uint8_t {
  kModule,        ///< The script's own, with its parallelization undone.
  kScriptModule,  ///< As the script builds it on one rank.
  kFunction,      ///< The target's `reference`.
  kScript,        ///< No module, but the whole script on one rank.
};

struct ReferenceCall {
  Named<Numbers> members;  ///< Those that have changed since the call before.
  std::vector<Numbers> inputs;
};

/// A result of a reference, as PyTorch computed it.
struct ReferenceValue {
  Moment moment;
  Numbers numbers;
};

struct ReferenceGradients {
  Named<ReferenceValue> gradients;
  Recording recording;  ///< Of all its calls and their backward.
};

/// One rank's exported graphs, which ran after its script.
struct Exported {
  struct Result {
    std::string name;
    bool is_gradient = false;
    Numbers eager;
  };
  struct Graph {
    enum class Kind : std::uint8_t { kJoint, kAfterPass, kPartitioned };

    Kind kind = Kind::kJoint;
    int program = 0;
    OpRange ops;
    std::vector<Moment> results;
  };

  Id frame = kNone;  ///< The call of the model.
  std::vector<Result> results;
  std::vector<Graph> graphs;
};

/// What only the user's interpreter can do: it runs code and measures, and decides nothing.
/// Calls block. Apart from `Incomparable`, whatever one throws ends the validation.
class Backend {
 public:
  Backend() = default;
  virtual ~Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  virtual void progress(const std::string& message, double fraction) = 0;

  /// The ranks' processes stay until `end_runs`. `world_size` is what the script is told.
  virtual Run record(RunKind kind, int world_size, const Given& given) = 0;
  /// Lets go of all programs and numbers too.
  virtual void end_runs() = 0;

  /// Throws `Incomparable` if the programs cannot be captured as a CUDA graph.
  virtual Executed execute(const Execution& execution) = 0;
  virtual void release(int batch) = 0;

  /// `disturbed` are further computations of `expected`, with other rounding errors.
  virtual Comparison compare(const Numbers& found, const Numbers& expected, Precision precision,
                             const std::vector<Numbers>& disturbed) = 0;
  /// The relative error that rounding explains in a well-conditioned value.
  virtual double tolerance(Precision precision) = 0;
  /// Whether the parts of an assembled value are equal where they are replicas.
  virtual bool replicas_agree(const Numbers& assembled) = 0;
  /// For each tensor, the position of the first that is equal to it.
  virtual std::vector<int> first_equals(const std::vector<Numbers>& tensors) = 0;
  /// The position of the first of each set of equal tensors.
  std::vector<int> distinct(const std::vector<Numbers>& tensors) {
    const std::vector<int> firsts = first_equals(tensors);
    const std::set<int> each_once(firsts.begin(), firsts.end());
    return {each_once.begin(), each_once.end()};
  }
  virtual std::vector<Magnitude> magnitudes(const std::vector<Numbers>& tensors) = 0;

  // These three throw `Incomparable` if the user's code does not run in that way.

  /// Calls a reference for a top-level module of `program`, in that process. Returns each call's
  /// outputs.
  virtual std::vector<std::vector<ReferenceValue>> reference_forward(
      int program, int module, ReferenceKind kind, const std::vector<ReferenceCall>& calls) = 0;
  /// Follows `reference_forward`, with the gradients of each call's outputs.
  virtual ReferenceGradients reference_backward(
      int program, const std::vector<std::map<int, Numbers>>& tangents) = 0;
  /// For a rank of a run of the kind `kExported`.
  virtual Exported exported(int program) = 0;
};

}  // namespace shardlens::validation
