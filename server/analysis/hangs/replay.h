#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "server/analysis/hangs/meetings.h"

namespace shardlens::hangs {

/// Lets the recorded ranks go as far as their backends would, and tells who then waits for whom.
///
/// On Gloo a call begins when the script makes it, and a wait holds the host. On NCCL the calls of
/// one communicator run in order, a batch as one; a wait holds back the rank's later NCCL calls,
/// and the host only once it needs the GPU. On both, a send ends only when its receive has begun.
/// Ranks that were not recorded, or whose traces were cut short, hold nobody up.
class Replay {
 public:
  explicit Replay(const Meetings& meetings);

  /// The call that has begun and that holds the rank. With `to_the_end`, also one that it never
  /// waits for.
  [[nodiscard]] std::optional<CallId> stand_of(std::size_t rank, bool to_the_end) const;
  /// A member that `call` needs, and whose own call has not begun.
  [[nodiscard]] std::optional<std::size_t> awaited_by(CallId call) const;
  /// The call that keeps the member from its call in a meeting; none if it just never makes one.
  [[nodiscard]] std::optional<CallId> obstacle(std::size_t member, const Meeting& meeting) const;

 private:
  struct Step {
    enum class Kind : std::uint8_t { kStart, kWait, kSynchronize };
    Kind kind = Kind::kStart;
    std::size_t call = 0;
  };
  struct CallState {
    std::vector<std::size_t> behind;  ///< The batch before it on its communicator.
    std::size_t after = 0;            ///< How many of `awaited` must have ended.
    bool begun = false;
    bool ended = false;
  };
  struct RankState {
    std::vector<Step> steps;
    std::vector<CallState> calls;
    std::size_t next = 0;              ///< In `steps`.
    std::size_t started = 0;           ///< How many calls the host has made.
    std::vector<std::size_t> open;     ///< Those that have not ended, in order.
    std::vector<std::size_t> awaited;  ///< The NCCL calls that the rank has waited for.
    std::size_t awaited_ended = 0;     ///< So many at their start have ended.
  };

  [[nodiscard]] static RankState plan(const Meetings::Rank& rank);
  bool advance_host(std::size_t rank);
  bool advance_calls(std::size_t rank);
  [[nodiscard]] bool needs(CallId call, std::size_t member) const;
  [[nodiscard]] bool has_come(std::size_t member, const Meeting& meeting) const;
  /// The call itself if it has begun, else the one that holds it back.
  [[nodiscard]] CallId first_begun(CallId call) const;

  const Meetings& meetings_;
  std::vector<RankState> ranks_;
};

}  // namespace shardlens::hangs
