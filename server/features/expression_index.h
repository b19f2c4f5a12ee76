#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/features/module_tree.h"
#include "server/features/shard_sources.h"
#include "server/syntax/expressions.h"
#include "server/trace/trace.h"

namespace shardlens {

/// The runs of an expression in which it held the same kind of thing.
struct HeldInstances {
  Sighting::Subject subject = Sighting::Subject::kValue;
  std::string label;
  Id id = kNone;            ///< The first value, module or mesh.
  std::vector<Id> modules;  ///< Every module that was held, without repeats.
  std::vector<Id> roles;    ///< Of the values that are parameters, without repeats.
  Id gradient = kNone;      ///< A value that autograd delivered for one of the values.
  ShardSource source;
  bool sources_differ = false;  ///< Other values were unwrapped at other places.
  std::vector<Id> contexts;     ///< Without repeats.
  std::vector<Id> sightings;    ///< Of plain tensors.
  std::string spmd_type;        ///< The last that the `spmd_types` package gave one of them.
  int count = 0;                ///< Recomputation is not counted.
};

/// The calls of one kind of collective, with one size, that ran under an expression.
struct CausedCollectives {
  Id first_op = kNone;
  bool implicit = false;
  bool direct = false;  ///< For one of them, it is the innermost expression of the user's code.
  int count = 0;
};

struct ExpressionRecord {
  std::vector<HeldInstances> held;             ///< In the order in which they were first seen.
  std::vector<CausedCollectives> collectives;  ///< For a target, those of its right side.
  Id first_op = kNone;  ///< The first op that ran under it, outside set-up if there is one.
};

/// A trace, summarised for each expression of the user's code. Building it takes a pass over the
/// trace and parses its files: do that once, away from the thread that answers requests. Look-ups
/// do not depend on the number of ops. It never changes, and several threads may read it at once.
class ExpressionIndex {
 public:
  struct File {
    syntax::Document document;  ///< The text that ran.
    std::shared_ptr<const std::vector<syntax::Binding>> bindings;
    std::map<TextRange, ExpressionRecord> expressions;
  };

  /// Files that `earlier` has with the same text are not parsed again.
  explicit ExpressionIndex(std::shared_ptr<const Trace> trace,
                           const ExpressionIndex* earlier = nullptr);

  [[nodiscard]] const Trace& trace() const { return *trace_; }
  /// Null when the file did not run.
  [[nodiscard]] const File* file(std::string_view path) const;
  [[nodiscard]] const ModuleTree& modules() const { return modules_; }

 private:
  std::shared_ptr<const Trace> trace_;
  std::map<std::string, File, std::less<>> files_;
  ModuleTree modules_;
};

}  // namespace shardlens
