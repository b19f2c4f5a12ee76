#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/cli/compare/combinations.h"
#include "server/cli/outcome.h"

namespace shardlens::cli {

/// What became of one combination at one world size. It keeps no trace, since there may be many.
struct ComparedRun {
  struct Figures {
    bool fits = false;
    double step_seconds = 0, exposed_seconds = 0, mfu = 0;
    double samples_per_second = 0, tokens_per_second = 0;  ///< For each GPU; 0 when not known.
    std::int64_t reserved = 0;
    std::int64_t available = 0;  ///< What the allocator can reserve at most.
    std::vector<std::string> unknown_operators, caveats;
  };

  Combination values;
  int world_size = 1;
  std::optional<Figures> figures;  ///< None if it failed.
  std::string estimate = "null";   ///< As JSON.
  std::string reason;              ///< Why it failed or does not fit; else empty.
  bool is_complete = true;         ///< False if the reason is a limit of shardlens.

  [[nodiscard]] bool fits() const { return figures && figures->fits; }
};

/// Of an analysed target.
ComparedRun summarize_run(Combination values, const TargetOutcome& target);

/// What speed is counted in: the finest that all runs with figures have.
enum class SpeedUnit : std::uint8_t { kTokens, kSamples, kSteps };

SpeedUnit speed_unit(const std::vector<ComparedRun>& runs);
/// "tokens".
std::string_view spell(SpeedUnit unit);
/// So many a second for each GPU; 0 if it failed.
double speed_of(const ComparedRun& run, SpeedUnit unit);

/// Positions in `runs`: those that fit by speed, then those that do not by memory, then the failed.
std::vector<std::size_t> best_first(const std::vector<ComparedRun>& runs);

/// "tp=2 batch=4 on 64 ranks".
std::string spell_combination(const Combination& values, int world_size);

}  // namespace shardlens::cli
