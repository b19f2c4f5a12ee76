#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "server/analysis/validation/parameters.h"
#include "server/analysis/validation/values.h"

/// Assembles the numbers of a parameter from what the ranks hold of it.
namespace shardlens::validation {

/// Something about a parameter, as a sum of moments with their weights.
using Aspect = std::function<std::vector<std::pair<Moment, double>>(const Parameter&)>;

std::vector<std::pair<Moment, double>> initial_value(const Parameter& parameter);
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

[[nodiscard]] Piece initial_piece(const Counterparts::Part& part);
[[nodiscard]] std::int64_t elements_in(const std::vector<Counterparts::Part>& parts);
/// All their elements, ordered by their initial values and padded to `length`.
[[nodiscard]] Numbers pool_of(const std::vector<Counterparts::Part>& parts, const Aspect& aspect,
                              const Values& values, const Values& initial, std::int64_t length);

}  // namespace shardlens::validation
