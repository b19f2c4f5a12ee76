#pragma once

#include <cstdint>

#include "server/trace/tensor_type.h"

namespace shardlens::variance {

inline constexpr int kNoDim = -1;

/// How a local tensor relates to its counterparts on the other ranks of one axis.
struct State {
  enum class Kind : std::uint8_t { kUnknown, kSame, kVarying, kPending };

  /// Why it differs between ranks, from the weakest evidence about `dim` to the strongest.
  enum class Source : std::uint8_t {
    kArgument,   ///< A number that is passed differs.
    kRandom,     ///< The generators' states differ.
    kData,       ///< The numbers differ, or ranks pick different items.
    kScatter,    ///< A hand-written collective gave each rank a part.
    kSlice,      ///< Ranks take different slices of one tensor.
    kPlacement,  ///< It is a DTensor's shard.
  };

  /// How it became a pending sum.
  enum class Sum : std::uint8_t {
    kReduction,    ///< Over a sharded dimension. It also has a meaning alone, as a local loss has.
    kLikely,       ///< As the next, if weights that differ between the ranks are shards.
    kContraction,  ///< A product with a weight that is sharded along the input's features.
    kDeclared,     ///< `to_local` of a `Partial` sum or average.
  };

  Kind kind = Kind::kUnknown;
  Source source = Source::kArgument;
  Sum sum = Sum::kReduction;
  /// Of a varying tensor, the dimension along which the ranks' tensors join into one.
  std::int8_t dim = kNoDim;
  /// When dimensions were flattened into `dim`, the size of those before the sharded one.
  std::int32_t outer = 1;

  // Of a tensor that is the same.
  bool zero : 1 = false;            ///< Zeros, or never written.
  bool blank : 1 = false;           ///< Some of it was never written, so its numbers mean nothing.
  bool weighty : 1 = false;         ///< Comes from weights or data, and is no mere constant.
  bool fraction : 1 = false;        ///< Was divided by the number of ranks.
  bool whole : 1 = false;           ///< Is known to be all of the value, and not equal by chance.
  bool whole_gradient : 1 = false;  ///< The same for the gradient of a loss that is `combined`.
  // Of one that is not.
  bool mixed : 1 = false;          ///< Parts of it are the same.
  bool own_part : 1 = false;       ///< Zero outside this rank's slice.
  bool nominal : 1 = false;        ///< A shard of a gradient whose numbers are equal so far.
  bool computed : 1 = false;       ///< Has been through a matrix product: it is no weight.
  bool presumed : 1 = false;       ///< `dim` rests on taking an `own_weight` for a shard.
  bool from_backward : 1 = false;  ///< `cause` is in the backward pass.
  // Of one that is unknown.
  bool from_peer : 1 = false;  ///< It came in a message, at a `recv` that every rank makes.
  // Of any.
  bool combined : 1 = false;  ///< The ranks worked on it together, so it is no rank's own.

  Id cause = kNone;      ///< The op at which it began to differ.
  Id witness = kNone;    ///< The value that differed there.
  Id summed_at = kNone;  ///< The op that made it a pending sum, or `whole`.
  Id full_term = kNone;  ///< The op that added what every rank holds in full.
  Id doubt = kNone;      ///< The suspicion that what happens to this tensor may still clear.

  [[nodiscard]] bool unknown() const { return kind == Kind::kUnknown; }
  [[nodiscard]] bool same() const { return kind == Kind::kSame; }
  [[nodiscard]] bool varying() const { return kind == Kind::kVarying; }
  [[nodiscard]] bool pending() const { return kind == Kind::kPending; }
  [[nodiscard]] bool differs() const { return varying() || pending(); }
  [[nodiscard]] bool sharded() const { return varying() && dim != kNoDim; }
  /// Whether `dim` is only the guess that ranks hold different samples.
  [[nodiscard]] bool guessed() const { return source < Source::kSlice; }
  /// Whether it is a weight that differs between the ranks, and so may be a shard of any layout.
  [[nodiscard]] bool own_weight() const {
    return varying() && dim == kNoDim && guessed() && weighty && !computed;
  }
  /// Whether it is a pending sum that means nothing until it is summed.
  [[nodiscard]] bool incomplete() const { return pending() && sum >= Sum::kContraction; }

  /// This, varying along `new_dim`.
  [[nodiscard]] State along(int new_dim) const {
    State state = *this;
    state.kind = Kind::kVarying;
    state.dim = static_cast<std::int8_t>(new_dim);
    state.outer = new_dim == kNoDim ? 1 : outer;
    return state;
  }

  /// This, as the pending sum that `op` makes.
  [[nodiscard]] State summed(Sum how, Id op) const {
    State state = along(kNoDim);
    state.kind = Kind::kPending;
    state.sum = how;
    state.summed_at = op;
    state.nominal = false;
    return state;
  }

  /// An unknown state with this one's doubt.
  [[nodiscard]] State forgotten() const { return {.doubt = doubt}; }
};

inline State same_state() { return {.kind = State::Kind::kSame}; }

inline State varying_state(State::Source source, int dim, Id cause, Id witness) {
  return State{.source = source, .cause = cause, .witness = witness}.along(dim);
}

}  // namespace shardlens::variance
