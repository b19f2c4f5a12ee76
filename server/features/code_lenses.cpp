#include "server/features/code_lenses.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <string_view>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

/// The range of the `forward` under which `module` counts: none when it is in another file, or
/// when an instance that encloses it has counted it there already.
Id lens_range(const Trace& trace, Id module, const std::string& file) {
  const Id range = trace.modules[module].forward;
  if (range == kNone || trace.files[trace.ranges[range].file].path != file) {
    return kNone;
  }
  for (Id outer = trace.modules[module].parent; outer != kNone;
       outer = trace.modules[outer].parent) {
    if (trace.modules[outer].forward == range) {
      return kNone;
    }
  }
  return range;
}

CostLens communication_lens(const ModuleCost& cost) {
  Traffic total;
  std::map<std::string, std::map<Phase, std::int64_t>> axes;
  for (const AxisTraffic& row : cost.communication) {
    total += row.traffic;
    axes[row.axis][row.phase] += row.traffic.moved;
  }
  std::vector<std::string> parts{count_of(total.count, "collective") + " a step"};
  for (const auto& [axis, phases] : axes) {
    std::vector<std::string> amounts;
    for (const auto& [phase, bytes] : phases) {
      amounts.push_back(fmt::format("{} {}", spell_bytes(bytes), spell(phase)));
    }
    parts.push_back(fmt::format("{}: {}", axis, fmt::join(amounts, ", ")));
  }
  parts.push_back("about " + spell_seconds(total.seconds));
  return {fmt::format("{} move{} {}", count_of(total.count, "collective"),
                      total.count == 1 ? "s" : "", spell_bytes(total.moved)),
          fmt::format("{}", fmt::join(parts, " · "))};
}

CostLens memory_lens(const MemoryUse& use, std::string_view prefix, int rank) {
  const std::string title = fmt::format("{}{} on rank {}", prefix, spell_bytes(use.total()), rank);
  return {title, fmt::format("{}: {}", title, spell_parts(use))};
}

}  // namespace

std::vector<ModuleCost> module_costs(const Trace& trace, const Analysis& analysis,
                                     const Settings& settings, const std::string& file) {
  std::map<Id, ModuleCost> costs;
  std::vector<Id> ranges(trace.modules.size(), kNone);
  for (Id module = 0; module < std::ssize(trace.modules); ++module) {
    ranges[module] = lens_range(trace, module, file);
    if (ranges[module] == kNone || module >= std::ssize(analysis.memory.modules)) {
      continue;
    }
    ModuleCost& cost = costs[ranges[module]];
    if (cost.instances++ == 0) {
      cost.location = trace.location_of_range(ranges[module]);
      cost.class_name = trace.modules[module].class_name;
      cost.path = trace.modules[module].path;
    }
    const MemoryUse& use = analysis.memory.modules[module];
    cost.memory.parameters += use.parameters;
    cost.memory.gradients += use.gradients;
    cost.memory.optimizer += use.optimizer;
    cost.memory.activations += use.activations;
    if (trace.modules[module].parent == kNone && use.parameters > 0) {
      cost.peak = analysis.memory.peak.use;
    }
  }

  std::map<Id, std::vector<CollectiveSummary>> collectives;
  const StepParts parts(trace);
  for (Id op = parts.begin; op < parts.end; ++op) {
    const Context& context = trace.contexts[trace.ops[op].context];
    if (!trace.calls[trace.ops[op].call].collective || !parts.is_in_step(op) ||
        context.step != parts.first_step + parts.steps - 1) {
      continue;
    }
    for (Id module = context.module; module != kNone; module = trace.modules[module].parent) {
      if (ranges[module] != kNone) {
        collectives[ranges[module]].push_back(summarize_collective(trace, op, parts));
      }
    }
  }

  std::vector<ModuleCost> result;
  for (auto& [range, cost] : costs) {
    cost.communication = estimate_cost(collectives[range], 1, settings).rows;
    result.push_back(std::move(cost));
  }
  std::ranges::sort(result, {}, &ModuleCost::location);
  return result;
}

std::vector<CostLens> cost_lenses(const ModuleCost& cost, int rank) {
  std::vector<CostLens> lenses;
  if (!cost.communication.empty()) {
    lenses.push_back(communication_lens(cost));
  }
  if (cost.peak.total() > 0) {
    lenses.push_back(memory_lens(cost.peak, "peak ", rank));
  } else if (cost.memory.total() > 0) {
    lenses.push_back(memory_lens(cost.memory, "", rank));
  }
  if (cost.instances > 1 && !lenses.empty()) {
    lenses.front().title.insert(0, fmt::format("all {}: ", cost.instances));
    lenses.front().detail.insert(0, fmt::format("{} instances · ", cost.instances));
  }
  return lenses;
}

}  // namespace shardlens
