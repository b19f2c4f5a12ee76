#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/analysis/diagnostic.h"
#include "server/analysis/sources.h"

namespace shardlens {

/// One rule of a `# shardlens: ignore[rule, ...]` comment.
struct Suppression {
  std::string rule;     ///< Empty for a bare `ignore`, which hides every rule.
  Location name;        ///< Of the rule's name; for a bare `ignore`, of the directive.
  TextRange removal;    ///< What to delete to be rid of it.
  TextRange statement;  ///< The one that the comment ends a line of, or stands alone before.
  bool used = false;
};

/// The suppression comments of all files that ran.
class Suppressions {
 public:
  explicit Suppressions(const Sources& sources);

  /// Whether a comment hides the finding; such comments are marked as used.
  bool hide(const Diagnostic& diagnostic);
  /// The edit that would hide the finding; none when it is on no statement.
  [[nodiscard]] std::optional<Fix> fix_for(const Diagnostic& diagnostic) const;
  [[nodiscard]] const std::vector<Suppression>& all() const { return suppressions_; }

 private:
  const Sources& sources_;
  std::vector<Suppression> suppressions_;
};

}  // namespace shardlens
