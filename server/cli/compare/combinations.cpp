#include "server/cli/compare/combinations.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <string_view>

#include <fmt/format.h>

#include "server/workspace/setup_error.h"

namespace shardlens::cli {
namespace {

constexpr const char* kVaryExample = "for example: --vary tp=1,2,4 -- --tp {tp}";

bool is_variable_name(std::string_view text) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
  };
  return !text.empty() && std::ranges::all_of(text, is_allowed);
}

Variable parse_variable(const std::string& option) {
  const std::size_t equals = option.find('=');
  if (equals == std::string::npos) {
    throw SetupError(fmt::format("`--vary {}` has no `=` with values after it", option),
                     kVaryExample);
  }
  Variable variable{option.substr(0, equals)};
  if (!is_variable_name(variable.name)) {
    throw SetupError(
        fmt::format("`--vary {}` needs a name of letters, digits, `_`, `-` and `.` before `=`",
                    option),
        kVaryExample);
  }
  std::set<std::string> seen;
  for (std::size_t start = equals + 1; start <= option.size();) {
    const std::size_t end = std::min(option.find(',', start), option.size());
    const std::string& value = variable.values.emplace_back(option.substr(start, end - start));
    if (value.empty()) {
      throw SetupError(fmt::format("`--vary {}` has an empty value", variable.name), kVaryExample);
    }
    if (!seen.insert(value).second) {
      throw SetupError(fmt::format("`--vary {}` has the value `{}` twice", variable.name, value),
                       "give each value once");
    }
    start = end + 1;
  }
  return variable;
}

std::string placeholder(const std::string& name) { return '{' + name + '}'; }

/// In one pass, so that a value that looks like a placeholder stays as it is.
std::string filled_in(std::string_view text, const Combination& combination) {
  std::string result;
  while (!text.empty()) {
    const auto match = std::ranges::find_if(
        combination, [&](const auto& entry) { return text.starts_with(placeholder(entry.first)); });
    const bool matches = match != combination.end();
    result += matches ? std::string_view(match->second) : text.substr(0, 1);
    text.remove_prefix(matches ? match->first.size() + 2 : 1);
  }
  return result;
}

}  // namespace

std::vector<Variable> parse_variables(const std::vector<std::string>& options) {
  std::vector<Variable> variables;
  for (const std::string& option : options) {
    Variable variable = parse_variable(option);
    if (std::ranges::count(variables, variable.name, &Variable::name) > 0) {
      throw SetupError(fmt::format("`--vary {}` is given twice", variable.name),
                       "list all its values in one --vary");
    }
    variables.push_back(std::move(variable));
  }
  return variables;
}

std::vector<Combination> combine(const std::vector<Variable>& variables, std::size_t world_sizes) {
  auto count = static_cast<double>(world_sizes);
  for (const Variable& variable : variables) count *= static_cast<double>(variable.values.size());
  if (count > kMostCombinations) {
    throw SetupError(fmt::format("there are {:.0f} combinations, and the limit is 1,000", count),
                     "give fewer values, or vary one thing after another");
  }
  std::vector<Combination> combinations(1);
  for (const Variable& variable : variables) {
    std::vector<Combination> longer;
    for (const Combination& start : combinations) {
      for (const std::string& value : variable.values) {
        longer.emplace_back(start).emplace_back(variable.name, value);
      }
    }
    combinations = std::move(longer);
  }
  return combinations;
}

void check_placeholders(const Target& target, const std::vector<Variable>& variables) {
  std::vector<std::string> texts = target.args;
  for (const auto& [name, value] : target.env) texts.push_back(value);
  for (const Variable& variable : variables) {
    const std::string wanted = placeholder(variable.name);
    const auto has_it = [&](const std::string& text) { return text.find(wanted) != text.npos; };
    if (std::ranges::none_of(texts, has_it)) {
      throw SetupError(
          fmt::format("`--vary {}` changes nothing: no argument of the script has `{}`",
                      variable.name, wanted),
          fmt::format("put it where the value belongs, as in `-- --{} {}`", variable.name, wanted));
    }
  }
  for (const std::string& argument : target.args) {
    if (!argument.starts_with('{') || !argument.ends_with('}')) continue;
    const std::string name = argument.substr(1, argument.size() - 2);
    if (is_variable_name(name) && std::ranges::count(variables, name, &Variable::name) == 0) {
      throw SetupError(fmt::format("the script's argument `{}` has no values", argument),
                       fmt::format("add --vary {}=A,B", name));
    }
  }
}

void substitute(Target& target, const Combination& combination) {
  for (std::string& argument : target.args) argument = filled_in(argument, combination);
  for (auto& [name, value] : target.env) value = filled_in(value, combination);
}

}  // namespace shardlens::cli
