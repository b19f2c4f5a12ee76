#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

namespace shardlens::backend {

/// How a value was computed, as far as that bounds its rounding error.
struct Precision {
  double epsilon = 0;  ///< Of the coarsest arithmetic, if that is coarser than the value's dtype.
  std::int64_t terms = 1;  ///< The length of the longest sum.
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
  std::vector<std::int64_t> index;  ///< Of the element that is furthest off.
  double found = 0;                 ///< That element.
  double expected = 0;
  double factor = 0;  ///< Not 0 when the whole value is that multiple of the expected one.
};

/// Compares tensors of one shape; integers must be equal. `disturbed` are further computations of
/// `expected` with other rounding errors. They widen the tolerance where a value is
/// ill-conditioned, which no formula can foresee.
Comparison compare(const at::Tensor& found, const at::Tensor& expected, Precision precision,
                   const std::vector<at::Tensor>& disturbed = {});

/// Euclidean, in double precision.
double norm_of(const at::Tensor& value);

/// `value` with random errors of the size that rounding in its dtype can build up.
at::Tensor disturb(const at::Tensor& value);

/// The distance from 1 to the next number; 0 for integers.
double epsilon_of(c10::ScalarType dtype);

}  // namespace shardlens::backend
