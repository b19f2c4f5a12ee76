#pragma once

#include <cstddef>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "server/analysis/sources.h"
#include "server/analysis/variance/axis.h"
#include "server/analysis/variance/doubts.h"
#include "server/analysis/variance/pairing.h"
#include "server/analysis/variance/store.h"
#include "server/analysis/variance/transfer.h"
#include "server/analysis/variance/updates.h"
#include "server/analysis/variance/variations.h"

namespace shardlens::variance {

/// Runs one rank's trace on states instead of numbers, for one axis. Its parts are the walk
/// (interpreter.cpp), local ops (local_ops.cpp), collectives (communication.cpp) and what the
/// program claims (claims.cpp).
class Interpreter {
 public:
  /// `operators` has an entry for each call of the trace. Refers to all its arguments.
  Interpreter(const Trace& trace, std::span<const Operator> operators, const Axis& axis,
              const Pairing& pairing, const Sources& sources);

  std::vector<Contradiction> run();
  /// After `run`.
  [[nodiscard]] State state_of(Id value) const { return store_.read(value); }
  /// After `run`: for each sighting of the trace.
  std::vector<Variation> take_variations() { return std::move(variations_); }

 private:
  using Kind = Contradiction::Kind;

  // The walk.
  void catch_up(Id op);
  void apply_digest(const Digest& digest, Pairing::Verdict verdict);
  void enter(Id op);
  void leave(Id op);
  void adopt_placement(Id dtensor, Id op);
  [[nodiscard]] const Context& context_of(Id op) const;
  [[nodiscard]] const Call& call_of(Id op) const;
  /// Whether the user's code ran it, and neither DTensor nor FSDP nor DDP.
  [[nodiscard]] bool hand_written(Id op) const;

  // Local ops.
  void compute(Id op);
  [[nodiscard]] Operand operand(Id op, int position) const;
  [[nodiscard]] std::vector<Id> targets_of(Id op) const;
  [[nodiscard]] std::vector<int> reads_of(Id op, std::size_t target, std::size_t targets) const;
  State evaluate(const Step& step, Id target, int index);
  [[nodiscard]] State with_other_arguments(const Step& step, const State& state, Id target) const;
  [[nodiscard]] State with_draw(const Step& step, const State& state, Id target) const;
  [[nodiscard]] State as_gradient(const Step& step, State state, Id target) const;
  Id carry_doubts(const Step& step, Id target);

  // Collectives.
  void communicate(Id op);
  [[nodiscard]] bool is_discarded(Id op) const;
  State received(Id op, const Operand& sent, Id target);
  State reduced(Id op, const Operand& sent, State result);
  bool carry_gathered_parameters(Id op);

  // Claims.
  void check_read(Id op);
  void check_linearity(const Step& step);
  void check_sharded_dimension(const Step& step);
  Id check_sum(Id op, const Operand& summand, bool declared);
  void check_operands(Id op);
  void check_declaration(Id op, const State& state);
  void note_use_of_parameters(const Step& step);
  void check_parameter(const Gradient& gradient);
  Id suspect(Kind kind, Id op, Id value, const State& state);
  void attach(Id value, Id doubt);

  const Trace& trace_;
  std::span<const Operator> operators_;
  const Axis& axis_;
  const Pairing& pairing_;
  const Sources& sources_;
  Doubts doubts_;
  Store store_;
  Updates updates_;

  std::vector<Id> open_;  ///< The compound ops around the current one.
  std::vector<Variation> variations_;
  std::size_t next_digest_ = 0;
  std::size_t next_gradient_ = 0;
  std::size_t next_disturbance_ = 0;
  std::unordered_map<Id, Pairing::Verdict> draws_;  ///< By random op.
  std::unordered_set<Id> parameters_;
  /// By a parameter's storage, what it was used with, if that was always this rank's own samples.
  std::unordered_map<Id, std::optional<State>> used_on_samples_;
  /// By op, the operands of sums over a sharded dimension that have had no nonlinear use yet.
  std::unordered_map<Id, Operand> sums_over_shards_;
  /// By storage, the parameters that FSDP has packed into it.
  std::unordered_map<Id, std::vector<State>> packed_;

  // Ranks have read different made-up numbers, so Python's results may differ only here.
  bool made_up_integers_ = false;
  bool made_up_floats_ = false;
  /// A forward pass summed what was guessed to be different samples, or equal: weights that look
  /// the same on all ranks may well be shards.
  bool guesses_refuted_ = false;
  /// A forward pass summed a product with weights that differ: they are shards indeed.
  bool presumption_confirmed_ = false;
};

}  // namespace shardlens::variance
