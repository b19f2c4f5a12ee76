#pragma once

#include <optional>
#include <string>

#include "server/analysis/diagnostic.h"
#include "server/analysis/validation/report.h"

namespace shardlens::validation {

/// Why a run's ranks cannot be compared: a fact of one of them, or the finding of
/// `collective-mismatch` on their traces. The run must outlive it.
struct RunFailure {
  const Trace* rank = nullptr;
  const Fact* fact = nullptr;  ///< An exception, a limit, or an essential feature that is lost.
  Diagnostic mismatch;         ///< If there is no fact.

  /// For a comparison that is left out because of it.
  [[nodiscard]] std::string clause() const;
  /// Ends the validation with it.
  void add_to(Report& report) const;
};

/// Nothing if all ranks reach their end, and real ones would too.
std::optional<RunFailure> find_failure(const Run& run);

/// The finding that `RunFailure::add_to` left in a validation's trace, if any.
std::optional<Diagnostic> mismatch_of(const Trace& validation);

}  // namespace shardlens::validation
