#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "server/analysis/validation/backend.h"
#include "server/analysis/validation/dataflow.h"

namespace shardlens::validation {

using Fields = decltype(Fact::fields);

/// The first value that is wrong.
struct Divergence {
  std::string comparison_name;  ///< "replicas", "operations", "unsharded" or "exported".
  Place place;
  int rank = 0;
  Comparison comparison;
  std::string operation;
  Fields details;
};

/// Something that was not validated.
struct Gap {
  std::string subject;
  std::string reason;
  Place place;
  /// What is computed from it is compared with the unsharded model all the same.
  bool covered = false;
};

/// Collects a validation's outcome as a trace of facts (docs/protocol.md, "Validation"). It copies
/// what it needs of a place.
class Report {
 public:
  void add(std::string kind, Fields fields, const Place& place = {});
  /// `source` has the text of the location's file, or else the location is left out.
  void add(std::string kind, Fields fields, const Trace& source, const Location& location);
  void add(const Gap& gap);
  void add(const Divergence& divergence);
  /// Takes over a fact of a rank's trace.
  void add(const Trace& rank, const Fact& fact);
  /// Without one of these two, the trace has finished.
  void end(Trace::Ending ending) { trace_.ending = ending; }
  void stop(std::string message, std::string help);

  [[nodiscard]] const Trace& trace() const { return trace_; }

 private:
  Id copy_frame(const Trace& from, Id frame);
  Id add_frame(const SourceFile& source, TextRange range, std::string function, Id caller);

  Trace trace_{.ending = Trace::Ending::kFinished};
};

/// For the field `reference` of a fact.
std::string spell(ReferenceKind kind);

}  // namespace shardlens::validation
