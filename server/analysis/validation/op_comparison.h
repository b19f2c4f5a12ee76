#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/analysis/validation/rank_checks.h"
#include "server/analysis/validation/report.h"

namespace shardlens::validation {

/// The comparisons `replicas` and `operations`: what is declared replicated is equal on all ranks,
/// and each op on DTensors, reassembled, equals that op on its reassembled inputs.
class OpComparison {
 public:
  /// `ranks` must outlive it.
  explicit OpComparison(const Ranks& ranks);

  /// What the backend is to measure. The other methods take one measurement for each.
  [[nodiscard]] const std::vector<Check>& checks() const { return checks_; }

  [[nodiscard]] std::optional<Divergence> first_divergence(
      const std::vector<Measurement>& measurements, bool replicas_only) const;
  /// Tells what agreed, and returns what could not be compared, each reason once.
  std::vector<Gap> summarize(const std::vector<Measurement>& measurements, Report& report) const;

 private:
  struct Site {
    std::string name;
    RankCheck::Kind kind;
    Place place;
    Id order;
    std::vector<Sharding> shardings;  ///< Of the check's operands.
    std::string obstacle;
  };

  void join(const std::vector<const RankCheck*>& sides);

  const Ranks& ranks_;
  std::vector<Check> checks_;
  std::vector<Site> sites_;
  std::vector<Gap> gaps_;
};

}  // namespace shardlens::validation
