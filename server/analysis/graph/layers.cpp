#include "server/analysis/graph/layers.h"

#include <algorithm>
#include <iterator>
#include <map>

namespace shardlens::graph {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

}  // namespace

bool is_numbered(std::string_view path) {
  const std::string_view last = path.substr(path.rfind('.') + 1);
  return !last.empty() && std::ranges::all_of(last, is_digit);
}

std::string without_numbers(std::string_view text) {
  std::string pattern;
  for (const char letter : text) {
    if (!is_digit(letter)) {
      pattern += letter;
    } else if (!pattern.ends_with('#')) {
      pattern += '#';
    }
  }
  return pattern;
}

std::vector<Id> find_layers(const Trace& trace) {
  std::map<std::string_view, Id> by_path;
  for (const Module& module : trace.modules) {
    if (module.parent != kNone && is_numbered(trace.modules[module.parent].path)) {
      by_path.try_emplace(trace.modules[module.parent].path, module.parent);
    }
  }
  for (Id index = 0; index < std::ssize(trace.modules); ++index) {
    if (const Module& module = trace.modules[index];
        module.forward != kNone && is_numbered(module.path)) {
      by_path.try_emplace(module.path, index);
    }
  }
  std::vector<Id> layers(trace.modules.size(), kNone);
  for (Id module = 0; module < std::ssize(layers); ++module) {
    for (Id above = module; above != kNone && layers[module] == kNone;
         above = trace.modules[above].parent) {
      if (const auto found = by_path.find(trace.modules[above].path); found != by_path.end()) {
        layers[module] = found->second;
      }
    }
  }
  return layers;
}

}  // namespace shardlens::graph
