#include "server/analysis/estimate/attribution.h"

#include <algorithm>
#include <functional>
#include <sstream>
#include <tuple>
#include <utility>

#include "server/trace/notation.h"

namespace shardlens::estimate {
namespace {

/// "blocks.*.attention" for "blocks.3.attention.query".
std::string layer_pattern(const std::string& path) {
  std::istringstream parts(path);
  std::string pattern;
  for (std::string part; std::getline(parts, part, '.');) {
    const bool follows_index = pattern.ends_with('*');
    const bool is_index = part.find_first_not_of("0123456789") == std::string::npos;
    pattern += (pattern.empty() ? "" : ".") + (is_index ? "*" : part);
    if (follows_index && !is_index) break;
  }
  return pattern;
}

Id range_of(const Trace& trace, Id frame) {
  return frame == kNone ? kNone : trace.frames[frame].range;
}

/// Adds what each frame or module costs itself to its range, and to those of all that enclose it;
/// but once, where several of them have the same range.
template <class RangeOf, class OuterOf>
std::map<Id, Share> sum_outwards(const std::vector<Share>& own, std::size_t ranges,
                                 const RangeOf& range_for, const OuterOf& outer_of) {
  std::map<Id, Share> sums;
  std::vector<Id> charged_by(ranges, kNone);
  for (Id inner = 0; inner < std::ssize(own); ++inner) {
    if (own[inner].seconds() == 0 && own[inner].held == 0) continue;
    for (Id outer = inner; outer != kNone; outer = outer_of(outer)) {
      const Id range = range_for(outer);
      if (range != kNone && std::exchange(charged_by[range], inner) != inner) {
        sums[range] += own[inner];
      }
    }
  }
  return sums;
}

/// The user's modules that have children, and around them only wrappers such as DDP's.
std::vector<Id> find_models(const Trace& trace) {
  std::vector<int> children(trace.modules.size());
  for (const Module& module : trace.modules) {
    if (module.parent != kNone) ++children[module.parent];
  }
  std::vector<Id> models;
  for (Id module = 0; module < std::ssize(trace.modules); ++module) {
    Id outer = trace.modules[module].parent;
    while (outer != kNone && children[outer] == 1 && trace.modules[outer].forward == kNone) {
      outer = trace.modules[outer].parent;
    }
    if (outer == kNone && children[module] > 0 && trace.modules[module].forward != kNone) {
      models.push_back(module);
    }
  }
  return models;
}

}  // namespace

Share& Share::operator+=(const Share& other) {
  forward += other.forward;
  backward += other.backward;
  optimizer += other.optimizer;
  held += other.held;
  return *this;
}

Shares attribute(const Trace& trace, const Timeline& timeline, std::span<const LiveTensor> held) {
  std::vector<Share> frames(trace.frames.size());
  std::vector<Share> modules(trace.modules.size());
  const auto charge = [&](Id frame, Id module, const Share& share) {
    if (frame != kNone) frames[frame] += share;
    if (module != kNone) modules[module] += share;
  };
  for (const Span& span : timeline.spans) {
    const Context& context = trace.contexts[trace.ops[span.op].context];
    Share share;
    (context.phase == Phase::kForward    ? share.forward
     : context.phase == Phase::kBackward ? share.backward
                                         : share.optimizer) = span.cost();
    charge(context.frame, context.module, share);
  }
  for (const LiveTensor& tensor : held) charge(tensor.frame, tensor.module, {.held = tensor.bytes});

  Shares shares;
  const auto by_expression = sum_outwards(
      frames, trace.ranges.size(), [&](Id frame) { return trace.frames[frame].range; },
      [&](Id frame) { return trace.frames[frame].caller; });
  for (const auto& [range, share] : by_expression) {
    shares.expressions[trace.location_of_range(range)] += share;
  }
  const auto by_class = sum_outwards(
      modules, trace.ranges.size(), [&](Id module) { return trace.modules[module].forward; },
      [&](Id module) { return trace.modules[module].parent; });
  for (const auto& [range, share] : by_class) {
    shares.modules[trace.location_of_range(range)].share += share;
  }
  for (const Id model : find_models(trace)) {
    shares.modules[trace.location_of_range(trace.modules[model].forward)].is_top_level = true;
  }
  return shares;
}

std::vector<LineCost> costliest_lines(const Trace& trace, const Timeline& timeline) {
  std::map<std::pair<Id, int>, double> by_line;
  for (const Span& span : timeline.spans) {
    const Id range = range_of(trace, trace.contexts[trace.ops[span.op].context].frame);
    if (range == kNone) continue;
    by_line[{trace.ranges[range].file, trace.ranges[range].range.begin.line}] += span.cost();
  }
  std::vector<LineCost> lines;
  for (const auto& [line, seconds] : by_line) {
    lines.push_back({{trace.files[line.first].path, {.begin = {line.second}}}, seconds});
  }
  std::ranges::stable_sort(lines, std::greater{}, &LineCost::seconds);
  return lines;
}

std::vector<ModuleMemory> memory_by_module(const Trace& trace, std::span<const LiveTensor> held) {
  std::map<Id, std::int64_t> by_module;
  for (const LiveTensor& tensor : held) by_module[tensor.module] += tensor.bytes;
  std::map<std::string, std::int64_t> by_pattern;
  for (const auto& [module, bytes] : by_module) {
    by_pattern[module == kNone ? "" : layer_pattern(trace.modules[module].path)] += bytes;
  }
  std::vector<ModuleMemory> modules;
  for (const auto& [path, bytes] : by_pattern) modules.push_back({path, bytes});
  std::ranges::stable_sort(modules, std::greater{}, &ModuleMemory::bytes);
  return modules;
}

std::vector<TensorGroup> largest_tensors(const Trace& trace, std::span<const LiveTensor> held) {
  std::map<std::tuple<Id, Id, std::string_view>, std::size_t> positions;
  std::vector<TensorGroup> groups;
  for (const LiveTensor& tensor : held) {
    const Id type = trace.values[tensor.value].type;
    const auto [entry, fresh] = positions.try_emplace(
        {range_of(trace, tensor.frame), type, spell(tensor.part)}, groups.size());
    if (fresh) {
      groups.push_back({trace.location_of_frame(tensor.frame), spell_shape(trace.types[type]),
                        std::string(spell(tensor.part))});
    }
    ++groups[entry->second].count;
    groups[entry->second].bytes += tensor.bytes;
  }
  std::ranges::stable_sort(groups, std::greater{}, &TensorGroup::bytes);
  return groups;
}

}  // namespace shardlens::estimate
