#include "server/analysis/variance/store.h"

#include <algorithm>
#include <cstddef>

namespace shardlens::variance {
namespace {

/// The state of a storage after a part of it was written.
State after_partial_write(const State& before, State part, bool displaced) {
  if (before.unknown() || part.unknown()) {
    return {};
  }
  if (part.same() && !displaced) {
    // Enough such writes would make all of it the same.
    if (!before.same()) {
      return {};
    }
    part.zero = part.zero && before.zero;
    part.blank = before.blank;
    part.whole = part.whole_gradient = false;
    return part;
  }
  // Each rank may put its own shard back into what was gathered.
  if (part.same() || (displaced && !before.zero)) {
    return {};
  }
  if (!part.pending() || before.varying()) {
    part = part.along(kNoDim);
  }
  part.mixed = true;
  return part;
}

}  // namespace

Store::Store(const Trace& trace, const std::vector<bool>& displaced, Doubts& doubts)
    : trace_(trace),
      displaced_(displaced),
      doubts_(doubts),
      values_(trace.values.size()),
      storages_(trace.storages.size()) {
  for (std::size_t storage = 0; storage < storages_.size(); ++storage) {
    storages_[storage].bytes = trace.storages[storage].bytes;
  }
  for (const StorageChange& change : trace.storage_changes) {
    storages_[change.storage].bytes = std::max(storages_[change.storage].bytes, change.bytes);
  }
  for (const Role& role : trace.roles) {
    const Id storage = trace.values[role.value].storage;
    if (role.kind == Role::Kind::kParameter && storage != kNone) {
      storages_[storage].parameter = true;
    }
  }
}

State Store::read(Id value) const {
  value = plain(value);
  const Id storage = trace_.values[value].storage;
  if (storage == kNone) {
    return values_[value].state;
  }
  const Contents& contents = storages_[storage];
  State state =
      values_[value].version == contents.version ? values_[value].state : derive(value, contents);
  if (contents.parameter) {
    // Whatever a parameter starts as, training changes it; and it has no samples.
    state.zero = state.whole_gradient = state.combined = state.computed = false;
    state.weighty = true;
    state.whole = state.whole && state.source == State::Source::kPlacement;
    if (state.varying() && state.guessed()) {
      state = state.along(kNoDim);
    }
  }
  return state;
}

bool Store::holds_parameter(Id value) const {
  const Id storage = trace_.values[value].storage;
  return storage != kNone && storages_[storage].parameter;
}

void Store::write(Id value, const State& state) {
  value = plain(value);
  if (const Id storage = trace_.values[value].storage; storage != kNone) {
    Contents& contents = storages_[storage];
    if (!fills_storage(value) && contents.version > 0) {
      const Id doubt = doubts_.join(contents.state.doubt, state.doubt);
      contents.state = after_partial_write(contents.state, state, displaced_[value]);
      contents.state.doubt = doubt;
    } else {
      contents.state = state;
      contents.seen_as = value;
    }
    ++contents.version;
  }
  describe(value, state);
}

void Store::describe(Id value, const State& state) {
  value = plain(value);
  values_[value].state = state;
  if (const Id storage = trace_.values[value].storage; storage != kNone) {
    Contents& contents = storages_[storage];
    values_[value].version = contents.version;
    const Id doubt = doubts_.join(contents.state.doubt, state.doubt);
    if (fills_storage(value)) {
      contents.state = state;
      contents.seen_as = value;
    }
    contents.state.doubt = doubt;
  }
}

void Store::forget(Id storage) {
  storages_[storage].state = storages_[storage].state.forgotten();
  ++storages_[storage].version;
}

Id Store::plain(Id value) const {
  return trace_.values[value].local == kNone ? value : trace_.values[value].local;
}

bool Store::fills_storage(Id value) const {
  const TensorType& type = trace_.type_of(value);
  return trace_.values[value].offset == 0 && std::ranges::count(type.strides, 0) == 0 &&
         type.bytes() >= storages_[trace_.values[value].storage].bytes;
}

State Store::derive(Id value, const Contents& contents) const {
  const State& state = contents.state;
  if (displaced_[value] || (state.mixed && !fills_storage(value))) {
    return state.forgotten();
  }
  if (state.sharded() && (contents.seen_as == kNone ||
                          trace_.values[contents.seen_as].type != trace_.values[value].type)) {
    return state.along(kNoDim);
  }
  return state;
}

}  // namespace shardlens::variance
