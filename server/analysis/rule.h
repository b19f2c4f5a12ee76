#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/analysis/diagnostic.h"

namespace shardlens {

class Evidence;

/// Findings that agree in place and message are merged afterwards.
using Findings = std::vector<Diagnostic>;

/// A rule with its manual. Prose is Markdown; the examples are Python that follows
/// `example_preamble()`, and tests run them.
struct Rule {
  std::string_view name;                   ///< "wrong-gradient".
  Severity severity = Severity::kWarning;  ///< The default; for a rule with several, the worst.
  std::string_view severity_note;          ///< "warning from 1 MiB, else note"; mostly empty.
  std::string_view summary;                ///< What it finds, as a phrase with no full stop.
  std::string_view explanation;            ///< Why that matters, and what the rule knows.
  std::string_view bad;                    ///< Gets this finding.
  std::string_view good;                   ///< The same, mended.
  std::string_view configuration;          ///< TOML that the examples need; mostly empty.
  /// It finds what changes the training without an error, so a validation runs it too, and does
  /// not pass with a warning or an error of it.
  bool is_silent_fault = false;
  /// Appends findings, each with its default severity; the caller fills in `rule`. Null for a
  /// rule whose findings are made elsewhere.
  void (*check)(const Evidence& evidence, Findings& findings) = nullptr;
};

/// Every rule, in the order of the reference.
std::span<const Rule* const> all_rules();
/// Null for an unknown name.
const Rule* find_rule(std::string_view name);
/// The rule's name that is spelled most like `name`; empty when none comes close.
std::string_view nearest_rule(std::string_view name);

/// "error", "warning" or "note".
std::string_view spell(Severity severity);

/// The imports and the two-rank `mesh` that all examples begin with.
std::string_view example_preamble();
/// One rule's manual as Markdown, for `shardlens explain` and SARIF.
std::string render_manual(const Rule& rule);
/// The text of docs/rules.md.
std::string render_rule_reference();

}  // namespace shardlens
