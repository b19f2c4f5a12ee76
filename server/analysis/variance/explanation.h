#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "server/analysis/evidence.h"
#include "server/analysis/variance/variance.h"

namespace shardlens {

/// Contradictions of one kind at one place: in several layers, steps, parameters or axes.
struct Repeated {
  Location location;
  std::vector<const Contradiction*> all;

  [[nodiscard]] const Contradiction& first() const { return *all.front(); }
  /// "`tp`", or "`dp` and `tp`".
  [[nodiscard]] std::string axes() const;
};

std::vector<Repeated> contradictions_of(const Evidence& evidence,
                                        std::initializer_list<Contradiction::Kind> kinds);

/// Why the tensor differs: "is sharded on `tp`".
std::string spell_reason(const Contradiction& contradiction);
/// The same with the tensor at which it began: "`x`, which is sharded on `tp`".
std::string spell_cause(const Contradiction& contradiction, const Sources& sources);
/// Adds the place at which it began to differ.
void relate_cause(Diagnostic& diagnostic, const Contradiction& contradiction);
/// No file for kNone.
Location location_of_op(const Trace& trace, Id op);

}  // namespace shardlens
