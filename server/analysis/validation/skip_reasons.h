#pragma once

#include <string>
#include <vector>

#include "server/analysis/validation/alignment.h"

/// Reasons why a result may differ from its reference and yet be right. Each is a clause, and empty
/// if none holds. A result that differs while one does is reported as not validated.
namespace shardlens::validation {

/// The unsharded module gets the same parameters and inputs, and nothing else.
std::string reason_to_skip_module(const Dataflow& rank, const TopLevelModule& module);
/// Nor does it get the inputs of other ranks than `batch`, which may be parts of the same samples.
std::string reason_to_skip_own_inputs(const Dataflow& rank, const TopLevelModule& module,
                                      const std::vector<int>& batch);
std::string reason_to_skip_gradient(const Dataflow& rank, const TopLevelModule& module,
                                    const std::string& parameter);

/// The script on one rank is a reference only while it computes the same from the same data.
/// `origins` made the result on the first rank.
std::string reason_to_skip_script(const Alignment& alignment, const Trail& trail,
                                  const Match& result, const std::vector<Id>& origins,
                                  bool is_gradient);

/// Whether the ranks give their top-level modules different inputs.
bool inputs_depend_on_rank(const Ranks& ranks);

}  // namespace shardlens::validation
