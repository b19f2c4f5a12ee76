#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "server/analysis/validation/backend.h"
#include "server/analysis/validation/dataflow.h"

namespace shardlens::validation {

/// One value, as each rank holds it.
using Pieces = std::map<int, Piece>;

/// How many executions with errors of the size of rounding tell how far a value may be off.
inline constexpr int kDisturbedRuns = 4;

/// How near a sharded value comes to the unsharded one.
struct Match {
  Comparison comparison;
  Sharding sharding;  ///< Under which the pieces come nearest.

  [[nodiscard]] int rank() const { return sharding.owner(comparison.element); }
};

/// The values that executions of some programs have kept.
class Values {
 public:
  Values(Backend& backend, std::vector<int> programs, Precision precision);

  /// Executes the programs, and keeps `pieces` beside what earlier executions kept.
  Executed execute(const std::vector<Piece>& pieces, Execution::Mode mode = Execution::Mode::kPlain,
                   const std::vector<Check>& checks = {});
  /// For the same programs, with nothing kept.
  [[nodiscard]] Values fresh() const { return {*backend_, programs_, precision_}; }
  /// From now on, a plain tensor may also lie on two axes of ranks, and integers may be terms.
  void try_more_layouts() { tries_more_layouts_ = true; }
  /// Has the backend free what was kept.
  void release();

  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] Precision precision() const { return precision_; }
  [[nodiscard]] const Numbers& operator[](const Piece& piece) const;

  /// Nothing if the pieces do not fit the sharding, or if its replicas differ.
  [[nodiscard]] std::optional<Numbers> whole(const Pieces& pieces, const Sharding& sharding) const;
  /// The same, by the pieces' own sharding. Plain ones are taken as replicas.
  [[nodiscard]] std::optional<Numbers> whole(const Pieces& pieces) const;
  [[nodiscard]] bool same_everywhere(const Pieces& pieces) const;

  /// A plain tensor declares no sharding, so it is given the one that fits best; with `sums`, its
  /// pieces may be terms. Nothing if none gives the expected shape. `disturbed` is asked for other
  /// computations of `expected` only if the value differs.
  [[nodiscard]] std::optional<Match> match(
      const Pieces& pieces, const Numbers& expected, bool sums,
      const std::function<std::vector<Numbers>()>& disturbed = {}) const;

 private:
  /// Each of its shardings must give the expected value.
  using Layout = std::vector<Sharding>;

  [[nodiscard]] std::vector<Layout> layouts(const Pieces& pieces, const Shape& shape,
                                            bool sums) const;
  [[nodiscard]] std::optional<Match> worst(const Pieces& pieces, const Layout& layout,
                                           const Numbers& expected,
                                           const std::vector<Numbers>& disturbed) const;

  Backend* backend_;
  std::vector<int> programs_;
  Precision precision_;
  bool tries_more_layouts_ = false;
  std::vector<int> batches_;
  std::map<Probe, Numbers> kept_;
};

/// Executions of a reference with errors of the size of rounding, made when they are first needed.
class DisturbedRuns {
 public:
  DisturbedRuns(Backend& backend, const Dataflow& reference, std::vector<Piece> wanted);

  const std::vector<Values>& runs();
  void release();

 private:
  Values blank_;
  std::vector<Piece> wanted_;
  std::vector<Values> runs_;
};

Values values_of(Backend& backend, const Ranks& ranks);
/// For a reference.
Values values_of(Backend& backend, const Dataflow& alone);

std::vector<int> ranks_of(const Pieces& pieces);
void append_pieces(std::vector<Piece>& list, const Pieces& pieces);
inline const Piece& first_piece(const Pieces& pieces) { return pieces.begin()->second; }
/// The sum of `terms`, which have one shape, over `divisor`.
Numbers total_of(std::vector<Numbers> terms, double divisor = 1);
/// The multiple of the expected value that was found, if that is a number of ranks into which
/// `world_size` can be grouped, or one over it; else 0.
double ranks_factor(const Comparison& comparison, std::size_t world_size);
/// Whether `tensors` vanish within the rounding of the largest of the `gradients`, as the gradient
/// of a bias that a softmax ignores does.
bool is_rounding_of_zero(const Values& values, const std::vector<Numbers>& gradients,
                         const std::vector<Numbers>& tensors);
bool is_floating(const TensorType& type);

}  // namespace shardlens::validation
