#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "server/analysis/validation/report.h"
#include "server/analysis/validation/values.h"

namespace shardlens::validation {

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
  double error = 0;
  std::vector<Gap> gaps;
  std::optional<Divergence> divergence;

  [[nodiscard]] int compared() const { return values + gradients; }
  [[nodiscard]] bool is_clean() const { return !divergence && gaps.empty() && compared() > 0; }
};

/// For a result that differs: where that begins, or a reason why it may be right all the same.
using Explanation = std::variant<Divergence, std::string>;
using Explain = std::function<Explanation(const Result&, const Match&)>;

/// Compares the results, which `values` must hold, up to the first divergence. Gaps with one reason
/// are told once.
void judge_results(const std::vector<Result>& results, const Values& values, const Explain& explain,
                   Judgement& judgement);

}  // namespace shardlens::validation
