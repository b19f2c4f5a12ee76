#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/features/flat_parameters.h"
#include "server/trace/trace.h"

namespace shardlens {

/// The modules of a trace as a forest, with what each one stores.
class ModuleTree {
 public:
  struct Entry {
    std::string name;  ///< Its path from its parent; empty for a root.
    std::vector<Id> children;
    /// Its own parameters and buffers, as positions in `Trace::roles`. Of the forms that a
    /// parameter takes, it is the one that is kept between steps, not FSDP's gathered copy.
    std::vector<Id> state;
    std::vector<FlatParameter> flat;  ///< Its parameters under FSDP1, which `state` leaves out.
    /// Equal for modules of the same class whose children and state have the same names and types.
    int likeness = -1;
    Id range = kNone;  ///< Where the user's code defines, made or used it.
    /// Of the state in and below it; tied parameters count once.
    std::int64_t local_bytes = 0;
    std::int64_t global_bytes = 0;
  };

  explicit ModuleTree(const Trace& trace);

  [[nodiscard]] const std::vector<Id>& roots() const { return roots_; }
  [[nodiscard]] const Entry& operator[](Id module) const { return entries_[module]; }

 private:
  std::vector<Id> roots_;
  std::vector<Entry> entries_;
};

/// "weight" for the role "blocks.0.norm.weight".
std::string own_name(const Role& role);

/// The type of what the traced rank holds of a value.
const TensorType& local_type_of(const Trace& trace, Id value);

}  // namespace shardlens
