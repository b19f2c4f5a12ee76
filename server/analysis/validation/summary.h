#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/analysis/diagnostic.h"
#include "server/trace/trace.h"

namespace shardlens {

/// How a validation went, in words. docs/protocol.md lists the facts that it is made from.
struct ValidationSummary {
  enum class Verdict : std::uint8_t {
    kPassed,        ///< It was compared with an unsharded model, and no result was left out.
    kPartial,       ///< All that was compared agrees; `lines` tell what was not.
    kFailed,        ///< A value diverges, or a rule finds a silent fault.
    kNotValidated,  ///< Nothing was compared, or the run was cut short.
  };

  Verdict verdict = Verdict::kNotValidated;
  std::string headline = "not validated: it did not start";  ///< One line that works alone.
  std::vector<std::string> lines;    ///< What was compared and the largest errors; what was not.
  std::vector<std::string> oracles;  ///< The names of those that ran.
  Location location;                 ///< Where the script failed.
  /// The script itself raised or hung. Recording its ranks tells more about that.
  bool script_failed = false;
};

/// `findings` are all of its capture, as the user sees them.
ValidationSummary summarize_validation(const Trace& validation,
                                       std::span<const Diagnostic> findings = {});

/// "passed", "partial", "failed" or "not_validated".
std::string_view spell(ValidationSummary::Verdict verdict);

/// What the `reference` field of a fact stands for: "the unsharded module".
std::string spell_reference(const Fact& fact);

}  // namespace shardlens
