#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "server/trace/call.h"

/// What validation knows about operators beyond their calls in a trace.
namespace shardlens::validation {

inline constexpr std::string_view kFromLocal = "dtensor.from_local";
inline constexpr std::string_view kToLocal = "dtensor.to_local";

enum class Trait : std::uint8_t {
  kNoEffect,       ///< On numbers.
  kUninitialized,  ///< It makes a tensor and writes nothing.
  kReadsScalar,
  kBookkeeping,  ///< Autograd's notes for backward, and its first tangent.
  kMayCopy,      ///< A view by its name, of which nobody expects that it shares memory.
  kListOfViews,
  kReorders,
  kReshapes,
  kSelectsSamples,  ///< Or collects them, if it does so along the first dimension.
  kLooksUp,         ///< In its first operand.
  kBatchNorm,
  kCountsTargets,    ///< Its last result is the divisor of its mean.
  kJoinsStatistics,  ///< Of the batches of several ranks.
  kClamps,
  kMultiplies,
  kDivides,
  kMatrixProduct,
  kConvolution,
  kPrivateResults,  ///< After the first: a kernel's notes, such as a random seed or a padded sum.
  kIndicesFirst,    ///< Its first result holds positions; between equal numbers any is right.
  kIndicesSecond,
  kFaithfulHandler,  ///< DTensor has a handler for it that computes what the op itself does.
};

bool has_trait(const Call& call, Trait trait);

/// Whether its result depends on a random generator.
bool draws(const Call& call);
/// The plain number by which it divides its first operand, if that is all that it does.
std::optional<double> divisor_of(const Call& call);
/// An all-to-all whose pieces differ in size sends each token where it belongs, and drops none.
bool routes_all_tokens(const Collective& collective);
/// For calls of different traces. The index of a device does not count.
bool same_arguments(const Call& one, const Call& other);

/// "mm" for "aten.mm.default", "from_local" for "dtensor.from_local".
std::string spell_operation(std::string_view name);

}  // namespace shardlens::validation
