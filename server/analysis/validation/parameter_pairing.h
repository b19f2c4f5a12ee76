#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "server/analysis/validation/parameters.h"
#include "server/analysis/validation/values.h"

/// Tells which of the ranks' tensors make up each parameter of the script on one rank.
namespace shardlens::validation {

/// Something about a parameter, as a sum of moments with their weights.
using Aspect = std::function<std::vector<std::pair<Moment, double>>(const Parameter&)>;

/// Zeros where there was none.
Aspect gradient_in(std::size_t update);
/// Also where it was not clipped.
Aspect unclipped_gradient_in(std::size_t update);
Aspect change_in(std::size_t update);

/// Parameters of the script on one rank, and what the ranks hold of them.
struct Counterparts {
  struct Part {
    const Dataflow* rank = nullptr;
    const Parameter* parameter = nullptr;
  };
  /// All the elements once. There are several where ranks are replicas.
  struct Copy {
    std::vector<Part> parts;
    std::vector<Axis> axes;  ///< Of plain parts. DTensors tell their own.
  };

  /// One, unless the ranks hold the elements in an order of their own, as in a flat buffer. They
  /// are then paired by their initial values.
  std::vector<Part> alone;
  std::vector<Copy> copies;
  bool is_pooled = false;

  [[nodiscard]] const Parameter& first() const { return *alone.front().parameter; }
  /// How many updates all of them have.
  [[nodiscard]] std::size_t updates() const;
  [[nodiscard]] bool have_equally_many_updates() const;
  /// `initial` holds the initial values, and `values` the aspect's.
  [[nodiscard]] Numbers of_copy(const Copy& copy, const Aspect& aspect, const Values& values,
                                const Values& initial) const;
  [[nodiscard]] Numbers expected(const Aspect& aspect, const Values& values,
                                 const Values& initial) const;
};

struct ParameterPairing {
  std::vector<Counterparts> pairs;
  /// What the script on one rank needs in order to start as the ranks do.
  std::vector<GivenMemory> given;
  /// Plain shards among those were taken to lie side by side, in the order of the ranks.
  bool is_guessed = false;
  /// Of what is held on one rank and not on some of the others, the change over the whole run.
  std::shared_ptr<std::deque<Parameter>> whole_runs = std::make_shared<std::deque<Parameter>>();
};

/// The values must hold `pieces_of_parameters`. Throws `Incomparable`.
ParameterPairing pair_parameters(const Ranks& ranks, const Values& ours, const Dataflow& alone,
                                 const Values& theirs);

}  // namespace shardlens::validation
