#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "server/workspace/target.h"

namespace shardlens::cli {

inline constexpr std::size_t kMostCombinations = 1000;

/// One `--vary NAME=A,B,C`.
struct Variable {
  std::string name;
  std::vector<std::string> values;
};

/// A value for each variable, after its name, in the order of the command line.
using Combination = std::vector<std::pair<std::string, std::string>>;

/// Throws SetupError.
std::vector<Variable> parse_variables(const std::vector<std::string>& options);

/// All of them, with the last variable changing fastest. Throws SetupError when, at so many world
/// sizes each, they are more than `kMostCombinations`.
std::vector<Combination> combine(const std::vector<Variable>& variables, std::size_t world_sizes);

/// Throws SetupError when a variable stands nowhere in the target's arguments and environment, or
/// when an argument is nothing but a `{NAME}` that has no values.
void check_placeholders(const Target& target, const std::vector<Variable>& variables);

/// Puts each value in place of its `{NAME}`.
void substitute(Target& target, const Combination& combination);

}  // namespace shardlens::cli
