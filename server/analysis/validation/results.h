#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "server/analysis/validation/report.h"
#include "server/analysis/validation/values.h"

namespace shardlens::validation {

inline constexpr const char* kZeroProvesNothing =
    "it is zero or not a number, which proves nothing; a later one of the `steps` may tell more";

/// An output or a gradient that must equal the sum of some references' values, over a divisor.
struct Result {
  struct Term {
    const Dataflow* reference = nullptr;
    Piece piece;
    Numbers numbers;
  };

  std::string subject;
  Place place;
  Pieces pieces;
  std::vector<Term> terms;
  std::optional<std::string> gradient_of;  ///< The name of a leaf; nothing for an output.
  double divisor = 1;
  bool may_be_partial = false;  ///< Plain pieces may be terms of it.
};

/// How a module, or the script, fared against one reference.
struct Judgement {
  ReferenceKind reference = ReferenceKind::kModule;
  std::string subject;
  int values = 0;
  int gradients = 0;
  int updates = 0;
  double error = 0;
  std::vector<Gap> gaps;
  std::optional<Divergence> divergence;
  /// Those that got a gradient from a module's reference, by rank and storage.
  std::set<std::pair<int, Id>> parameters;
  bool is_final = false;  ///< Its gaps are differences, which no other comparison can make good.

  [[nodiscard]] int compared() const { return values + gradients + updates; }
  [[nodiscard]] bool is_clean() const {
    return !divergence && std::ranges::all_of(gaps, &Gap::covered) && compared() > 0;
  }
};

/// For a result that differs: where that begins, or a reason why it may be right all the same.
using Explanation = std::variant<Divergence, std::string>;
using Explain = std::function<Explanation(const Result&, const Match&)>;

/// Compares the results, which `values` must hold, up to the first divergence. Gaps with one reason
/// are told once.
void judge_results(const std::vector<Result>& results, const Values& values, const Explain& explain,
                   Judgement& judgement);

}  // namespace shardlens::validation
