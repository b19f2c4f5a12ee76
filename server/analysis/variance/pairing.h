#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "server/analysis/variance/state.h"
#include "server/trace/trace.h"

namespace shardlens::variance {

/// Where the other ranks of an axis did something else than the rank that is analysed. All ids are
/// that rank's. Each enumeration is ordered so that, over several peers, the greatest counts.
struct Pairing {
  enum class Match : std::uint8_t {
    kEqual,
    kUnmatched,     ///< A peer did not run this op.
    kOtherFloat,    ///< It ran it with another floating-point argument,
    kOtherInteger,  ///< or with another integer, such as a slice's start.
  };

  enum class Verdict : std::uint8_t { kEqual, kUnknown, kDifferent };

  /// A peer passed another tensor.
  struct Substitute {
    enum class Kind : std::uint8_t {
      kUnrelated,
      kOtherItem,   ///< Another random draw, or another view of the same storage.
      kOtherPiece,  ///< Another result of the same split, along `dim`.
    };

    Kind kind = Kind::kUnrelated;
    int dim = kNoDim;
  };

  std::vector<Match> ops;
  std::vector<Verdict> digests;
  std::vector<bool> displaced;  ///< By value: it lies elsewhere in its storage on a peer.
  std::unordered_map<std::uint32_t, Substitute> operands;  ///< By position in `Trace::operands`.
  std::unordered_set<Id> swapped;        ///< Values in whose place a peer has passed another.
  std::unordered_set<Id> made_up_reads;  ///< Ops in which a peer read other made-up numbers.
  /// Storages that only a peer wrote to, each after the op before which it did; in order.
  std::vector<std::pair<Id, Id>> disturbed;
};

/// Matches ops by operator and stack, in order, in near-linear time. With no peer, all ops count as
/// equal and all digests as unknown.
Pairing pair_ranks(const Trace& subject, std::span<const Trace* const> peers);

}  // namespace shardlens::variance
