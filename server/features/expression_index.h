#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/syntax/expressions.h"
#include "server/trace/trace.h"

namespace shardlens {

/// The runs of an expression in which it held the same kind of thing.
struct HeldInstances {
  Sighting::Subject subject = Sighting::Subject::kValue;
  std::string label;
  std::vector<Id> ids;  ///< The first value or mesh; every module.
  Id gradient = kNone;  ///< The value that autograd delivered for the first value.
  /// For a plain tensor, the DTensor that it is, or is computed from, the local part of.
  Id source = kNone;
  Id source_op = kNone;          ///< The `to_local` of `source`, if there was one.
  bool is_source_shard = false;  ///< It is that local part itself.
  std::vector<Id> contexts;      ///< Without repeats.
  int count = 0;
};

/// The calls of one kind of collective, with one size, that ran under an expression.
struct CausedCollectives {
  Id first_op = kNone;
  bool implicit = false;
  int count = 0;
};

struct ExpressionRecord {
  std::vector<HeldInstances> held;  ///< In the order in which they were first seen.
  std::vector<CausedCollectives> collectives;
  Id first_op = kNone;  ///< The first op that ran under it, outside set-up if there is one.
};

/// A trace, summarised for each expression of the user's code. Building it takes a pass over the
/// trace and parses its files: do that once, away from the thread that answers requests. Look-ups
/// do not depend on the number of ops. It never changes, and several threads may read it at once.
class ExpressionIndex {
 public:
  struct File {
    syntax::Document document;  ///< The text that ran.
    std::vector<syntax::Binding> bindings;
    std::map<TextRange, ExpressionRecord> expressions;
  };

  explicit ExpressionIndex(std::shared_ptr<const Trace> trace);

  [[nodiscard]] const Trace& trace() const { return *trace_; }
  /// Null when the file did not run.
  [[nodiscard]] const File* file(std::string_view path) const;
  /// The positions in `Trace::roles` of the module's own parameters and buffers, as trained.
  [[nodiscard]] const std::vector<Id>& state_of(Id module) const { return module_state_[module]; }
  [[nodiscard]] const std::vector<Id>& children_of(Id module) const { return children_[module]; }

 private:
  std::shared_ptr<const Trace> trace_;
  std::map<std::string, File, std::less<>> files_;
  std::vector<std::vector<Id>> module_state_;
  std::vector<std::vector<Id>> children_;
};

}  // namespace shardlens
