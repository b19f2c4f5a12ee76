#pragma once

#include <optional>
#include <set>
#include <string>

#include "server/analysis/validation/step_differences.h"

namespace shardlens::validation {

/// Reasons why a step may differ from that of the script on one rank, and yet be right.
class StepReasons {
 public:
  /// Refers to all its arguments. `settled` are the nodes whose numbers both runs have.
  StepReasons(const StepContext& context, const StepDifference& difference, const Trail& trail,
              const std::set<Id>& settled);

  /// It is `covered` if the run on one rank is no reference, rather than the step another one.
  [[nodiscard]] std::optional<Gap> find() const;

 private:
  [[nodiscard]] std::optional<Gap> about_the_replicas() const;
  [[nodiscard]] std::string about_the_reference() const;
  [[nodiscard]] std::string about_the_factor() const;
  [[nodiscard]] std::string about_the_forward_pass() const;
  [[nodiscard]] bool adds_up_the_loss() const;
  [[nodiscard]] bool counts_its_own_tokens(Id node) const;
  [[nodiscard]] bool mixes_samples(Id node) const;
  [[nodiscard]] bool means_the_whole_batch() const;
  /// Of a node, on all ranks.
  [[nodiscard]] std::vector<Pieces> operands_of(Id node) const;
  [[nodiscard]] bool is_equal_among(const Pieces& pieces, const std::vector<int>& classes) const;

  const StepContext& context_;
  const StepDifference& difference_;
  const Trail& trail_;
  const Alignment& alignment_;
  const Dataflow& rank_;
  const Batches& batches_;
  std::set<Id> nodes_;       ///< Those that the step computes on the first rank.
  std::optional<Id> first_;  ///< The first that differs, if that is in a forward pass.
};

/// Whether what differs is that multiple of the expected value for every parameter.
bool has_common_factor(const StepContext& context, const StepDifference& difference, double factor);

}  // namespace shardlens::validation
