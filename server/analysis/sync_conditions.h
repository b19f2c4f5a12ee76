#pragma once

#include <string>
#include <vector>

#include "server/analysis/sources.h"

namespace shardlens {

/// An `if` that holds in more cases than those in which its loop has the gradients reduced.
struct WiderCondition {
  Location sync;  ///< The condition under which they are.
  Location condition;
  Location body;
  Location loop;
  std::string extra;  ///< The alternative that only the `if` has, as it is written.
};

/// Compares the conditions as text, with names replaced by what they are bound to. It knows
/// `no_sync`, `require_backward_grad_sync` and `set_requires_gradient_sync`.
std::vector<WiderCondition> find_wider_conditions(const Sources& sources);

}  // namespace shardlens
