#pragma once

#include <set>
#include <string>
#include <vector>

#include "server/analysis/validation/dataflow.h"

/// The parameters of one run.
namespace shardlens::validation {

/// Without the leaves that are mere inputs.
std::vector<const Parameter*> parameters_of(const Dataflow& rank);
std::vector<Piece> pieces_of_parameters(const Dataflow& rank);
/// The nodes that gave the parameters their initial values.
std::set<Id> initialization_of(const Dataflow& rank);
/// By an optimizer, or by the script itself.
bool is_updated(const Dataflow& rank, const Parameter& parameter);
/// Whether it comes from drawn or loaded numbers, and is no table that the script computes.
bool is_drawn_or_loaded(const Dataflow& rank, const Piece& piece);
/// "`head.weight`", or "a parameter [8, 4]".
std::string spell_parameter(const Dataflow& rank, const Parameter& parameter);

}  // namespace shardlens::validation
