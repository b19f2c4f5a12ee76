#pragma once

#include <map>
#include <string>

#include "server/trace/trace.h"

namespace shardlens {

/// By name, the parameters that get a gradient.
std::map<std::string, Id> trained_parameters(const Trace& trace);

/// By storage, the state of the generator that initialized it, unless more than updates have
/// changed it since. It tells the ranks' parameters apart where they have no numbers.
std::map<Id, std::string> find_first_draws(const Trace& trace);

}  // namespace shardlens
