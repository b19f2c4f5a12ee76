#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/analysis/diagnostic.h"
#include "server/analysis/evidence.h"
#include "server/analysis/variance/variance.h"

namespace shardlens {

/// The exception that ended some ranks. Each kind is one rule's.
struct Failure {
  enum class Kind : std::uint8_t {
    kMixedTensor,
    kNoShardingRule,
    kBadView,
    kMeshMismatch,
    kOther,
    kArtefact,  ///< A real run may well not raise it.
  };

  Kind kind = Kind::kOther;
  const Trace* trace = nullptr;  ///< Of the first rank that it ended.
  const Fact* fact = nullptr;
  std::vector<int> ranks;             ///< Empty when it ended all.
  const LocalShard* shard = nullptr;  ///< For a bad view of a plain tensor, that tensor.

  /// The inputs of the op that raised; none when no op did.
  [[nodiscard]] std::vector<Id> operands() const;
  /// Its operator, in backticks.
  [[nodiscard]] std::string operation() const;
  /// Adds what its first operands are, and where they were made.
  void describe_operands(Diagnostic& diagnostic, const Sources& sources) const;
  /// An error at the place of the exception, with the calls that led there.
  [[nodiscard]] Diagnostic diagnose(std::string message) const;
};

std::vector<Failure> classify_failures(const Evidence& evidence);

/// ", after printing: ..." with the last line of rank 0's output, which is where argparse and most
/// scripts tell why they exit. Empty when it printed nothing.
std::string last_words(const Capture& capture);

/// The sizes that a failed view asked for, -1 among them; none when they are not known.
std::vector<std::int64_t> requested_sizes(const Failure& failure);

/// Names the line of a library at which an `exception` or a `limit` was raised, if it was in one.
void note_library_frame(Diagnostic& diagnostic, const Fact& ending);

}  // namespace shardlens
