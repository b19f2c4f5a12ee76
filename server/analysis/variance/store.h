#pragma once

#include <cstdint>
#include <vector>

#include "server/analysis/variance/doubts.h"
#include "server/analysis/variance/state.h"
#include "server/trace/trace.h"

namespace shardlens::variance {

/// The states of a trace's plain tensors at one moment. A write through one view shows in the
/// others. A DTensor stands for its shard.
class Store {
 public:
  /// `displaced` is the pairing's.
  Store(const Trace& trace, const std::vector<bool>& displaced, Doubts& doubts);

  [[nodiscard]] State read(Id value) const;
  [[nodiscard]] bool holds_parameter(Id value) const;
  /// The value has new numbers.
  void write(Id value, const State& state);
  /// The numbers are as they were, but this is what is known about them.
  void describe(Id value, const State& state);
  /// Nothing is known about the storage any more.
  void forget(Id storage);

 private:
  struct Entry {
    State state;
    std::int32_t version = -1;  ///< Of its storage, when `state` was set.
  };

  struct Contents {
    State state;         ///< Of all of it.
    Id seen_as = kNone;  ///< The value whose dimensions `state` refers to.
    std::int32_t version = 0;
    std::int64_t bytes = 0;
    bool parameter = false;
  };

  [[nodiscard]] Id plain(Id value) const;
  [[nodiscard]] bool fills_storage(Id value) const;
  [[nodiscard]] State derive(Id value, const Contents& contents) const;

  const Trace& trace_;
  const std::vector<bool>& displaced_;
  Doubts& doubts_;
  std::vector<Entry> values_;
  std::vector<Contents> storages_;
};

}  // namespace shardlens::variance
