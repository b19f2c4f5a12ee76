#include "backend/compare.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>

namespace shardlens::backend {
namespace {

constexpr double kSingleEpsilon = std::numeric_limits<float>::epsilon();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// How many times the likely rounding error is still taken for rounding.
constexpr double kMargin = 4;
/// A wider tolerance could hide a factor of two, whose error is at least 0.5.
constexpr double kWidestTolerance = 0.3;
/// Single and double precision leave room to disturb by many roundings; half precision does not.
constexpr double kFineDisturbance = 64;
/// So many doubles stay in the processor's cache.
constexpr std::int64_t kChunk = 1 << 15;

at::Tensor as_flat_reals(const at::Tensor& value) {
  const at::Tensor real = value.is_complex() ? at::view_as_real(value.resolve_conj()) : value;
  return real.to(c10::kCPU).flatten();
}

/// The elements of a flat tensor from `first` on. Whole tensors of doubles would take most of the
/// time and memory of a validation.
at::Tensor chunk_of(const at::Tensor& flat, std::int64_t first) {
  return flat.slice(0, first, first + kChunk).to(c10::kDouble);
}

double number(const at::Tensor& scalar) { return scalar.item().toDouble(); }

/// Kernels sum half-precision terms in single precision and round once.
double formula_tolerance(double epsilon, std::int64_t terms) {
  return kMargin * (epsilon + std::min(epsilon, kSingleEpsilon) * std::sqrt(terms));
}

double square_of(const at::Tensor& chunk) { return number(chunk.dot(chunk)); }

/// `one - other`: 0 where both are the same infinity or both NaN, else infinite where one is.
at::Tensor difference(const at::Tensor& one, const at::Tensor& other) {
  at::Tensor plain = one.sub(other);
  if (std::isfinite(number(plain.sum()))) return plain;
  const at::Tensor same = one.eq(other).logical_or(one.isnan().logical_and(other.isnan()));
  return plain.masked_fill(same, 0).nan_to_num(kInfinity, kInfinity, kInfinity);
}

/// Of two flat tensors.
struct Deviation {
  double distance = 0;
  double norm = 0;         ///< Of the finite expected elements.
  double product = 0;      ///< Of those and the actual ones.
  std::int64_t worst = 0;  ///< The first element that is furthest off.
};

Deviation deviation_of(const at::Tensor& actual, const at::Tensor& wanted) {
  Deviation sums;
  double furthest = 0;
  for (std::int64_t first = 0; first < actual.numel(); first += kChunk) {
    const at::Tensor ours = chunk_of(actual, first);
    const at::Tensor theirs = chunk_of(wanted, first);
    const at::Tensor off = difference(ours, theirs).abs_();
    const at::Tensor finite = theirs.nan_to_num(0, 0, 0);
    sums.distance += square_of(off);
    sums.norm += square_of(finite);
    sums.product += number(ours.dot(finite));
    if (const double most = number(off.max()); most > furthest) {
      furthest = most;
      sums.worst = first + off.argmax().item().toLong();
    }
  }
  sums.distance = std::sqrt(sums.distance);
  sums.norm = std::sqrt(sums.norm);
  return sums;
}

/// The norm of what `combine` makes of the chunks of two flat tensors.
template <typename Combine>
double combined_norm(const at::Tensor& one, const at::Tensor& other, Combine combine) {
  double square = 0;
  for (std::int64_t first = 0; first < one.numel(); first += kChunk) {
    square += square_of(combine(chunk_of(one, first), chunk_of(other, first)));
  }
  return std::sqrt(square);
}

std::vector<std::int64_t> unravel(std::int64_t position, c10::IntArrayRef sizes) {
  std::vector<std::int64_t> index(sizes.size());
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    index[dim] = position % sizes[dim];
    position /= sizes[dim];
  }
  return index;
}

}  // namespace

double epsilon_of(c10::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case c10::kDouble:
      return std::numeric_limits<double>::epsilon();
    case c10::kFloat:
      return kSingleEpsilon;
    case c10::kHalf:
      return 0x1p-10;
    case c10::kBFloat16:
      return 0x1p-7;
    default:
      return c10::isFloatingType(dtype) ? 0x1p-4 : 0;
  }
}

double norm_of(const at::Tensor& value) {
  const at::Tensor flat = as_flat_reals(value);
  double square = 0;
  for (std::int64_t first = 0; first < flat.numel(); first += kChunk) {
    square += square_of(chunk_of(flat, first));
  }
  return std::sqrt(square);
}

at::Tensor disturb(const at::Tensor& value) {
  if (!value.defined() || !value.is_floating_point() || value.element_size() < 2) return value;
  const double epsilon = epsilon_of(value.scalar_type());
  const double size = epsilon > kSingleEpsilon ? epsilon : kFineDisturbance * epsilon;
  const at::Tensor exact = value.to(c10::kDouble);
  const at::Tensor factor = at::empty_like(exact).uniform_(1 - size, 1 + size);
  // Whole numbers are positions, counts and masks, which no rounding has touched.
  return exact.where(exact.eq(exact.round()), exact.mul(factor)).to(value.scalar_type());
}

Comparison compare(const at::Tensor& found, const at::Tensor& expected, Precision precision,
                   const std::vector<at::Tensor>& disturbed) {
  TORCH_CHECK(found.sizes() == expected.sizes(), "the shapes ", found.sizes(), " and ",
              expected.sizes(), " cannot be compared");
  const double own = std::max(epsilon_of(found.scalar_type()), epsilon_of(expected.scalar_type()));
  Comparison result;
  if (own > 0) {
    result.tolerance = formula_tolerance(std::max(own, precision.epsilon), precision.terms);
  }
  if (found.dtype() == expected.dtype() && found.device() == expected.device() &&
      found.element_size() > 1 && found.equal(expected)) {
    return result;
  }

  const at::Tensor actual = as_flat_reals(found);
  const at::Tensor wanted = as_flat_reals(expected);
  TORCH_CHECK(actual.numel() == wanted.numel(), "a complex value is compared with a real one");
  const auto [distance, norm, product, worst] = deviation_of(actual, wanted);
  if (distance == 0) {
    if (wanted.numel() > 0 && norm == 0 && number(wanted.isnan().all()) != 0) {
      result.outcome = Comparison::Outcome::kUndecided;
    }
    return result;
  }

  const double scale = norm > 0 ? norm : distance;
  result.error = std::isinf(distance) ? kInfinity : distance / scale;
  double noise = 0;
  for (const at::Tensor& variant : disturbed) {
    const auto shift = [](const at::Tensor& one, const at::Tensor& other) {
      return difference(one, other).nan_to_num(0, 0, 0);
    };
    noise = std::max(noise, combined_norm(as_flat_reals(variant), wanted, shift) / scale);
  }
  const double formula = result.tolerance;
  result.tolerance += kMargin * noise;
  // A factor near 1 would be rounding; a clean one far from 1 is not, however noisy the value.
  const double factor = norm > 0 ? product / (norm * norm) : 0;
  const auto unexplained = [factor](const at::Tensor& ours, const at::Tensor& theirs) {
    return ours.sub(theirs.nan_to_num(0, 0, 0), factor);
  };
  const double rest = combined_norm(actual, wanted, unexplained) / (scale * std::abs(factor));
  const bool scaled = actual.numel() > 1 && rest <= std::max(formula, 0.1 * result.error);
  if (result.error > result.tolerance) {
    result.outcome = Comparison::Outcome::kDiffers;
  } else if (result.error > formula && result.error > kWidestTolerance) {
    const bool clear = scaled && noise < kWidestTolerance;
    result.outcome = clear ? Comparison::Outcome::kDiffers : Comparison::Outcome::kUndecided;
  }

  result.index = unravel(found.is_complex() ? worst / 2 : worst, found.sizes());
  result.found = number(actual[worst]);
  result.expected = number(wanted[worst]);
  if (scaled) result.factor = factor;
  return result;
}

}  // namespace shardlens::backend
