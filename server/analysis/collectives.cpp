#include "server/analysis/collectives.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string_view>
#include <tuple>

#include "server/analysis/graph/layers.h"
#include "server/trace/nesting.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

std::vector<std::string_view> split_path(std::string_view path) {
  std::vector<std::string_view> parts;
  for (std::size_t begin = 0; begin < path.size();) {
    const std::size_t end = std::min(path.find('.', begin), path.size());
    parts.push_back(path.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

/// A pattern for both paths: `*` where they differ, or their common parent if their depths do.
std::string generalize(std::string_view left, std::string_view right) {
  const auto first = split_path(left);
  const auto second = split_path(right);
  std::string pattern;
  for (std::size_t index = 0; index < std::min(first.size(), second.size()); ++index) {
    const bool equal = first[index] == second[index];
    if (!equal && first.size() != second.size()) {
      break;
    }
    pattern += index == 0 ? "" : ".";
    pattern += equal ? first[index] : "*";
  }
  return pattern;
}

std::vector<Id> collectives_in(const Trace& trace) {
  std::vector<Id> found;
  for (Id op = 0; op < std::ssize(trace.ops); ++op) {
    if (trace.calls[trace.ops[op].call].collective && !trace.ops[op].failed) found.push_back(op);
  }
  return found;
}

bool lies_in_a_library(const Trace& trace, Id module) {
  for (Id outer = module; outer != kNone; outer = trace.modules[outer].parent) {
    if (trace.modules[outer].forward != kNone) return false;
  }
  return module != kNone;
}

/// Joins equal calls.
class Rows {
 public:
  void add(CollectiveSummary one) {
    const std::string layer = one.in_library ? graph::without_numbers(one.module) : "";
    const auto [row, fresh] =
        rows_.try_emplace({one.location, one.kind, one.axis, one.phase, one.implicit, one.bytes,
                           one.agent, one.after_loop, layer},
                          summaries.size());
    if (fresh) return summaries.push_back(std::move(one));
    CollectiveSummary& summary = summaries[row->second];
    ++summary.count;
    summary.module = generalize(summary.module, one.module);
  }

  std::vector<CollectiveSummary> summaries;

 private:
  using Key = std::tuple<Location, CollectiveKind, std::string, Phase, bool, std::int64_t,
                         std::string, bool, std::string>;
  std::map<Key, std::size_t> rows_;
};

}  // namespace

std::string_view spell_time(const CollectiveSummary& collective) {
  return collective.after_loop ? "after loop" : spell(collective.phase);
}

Id implicit_cause(const Trace& trace, Id op) {
  if (!is_implicit(trace, trace.ops[op])) {
    return kNone;
  }
  for (Id outer = trace.ops[op].parent; outer != kNone; outer = trace.ops[outer].parent) {
    if (trace.calls[trace.ops[outer].call].kind != Call::Kind::kBoundary) {
      return outer;
    }
  }
  return kNone;
}

CollectiveSummary summarize_collective(const Trace& trace, Id op) {
  const Collective& collective = *trace.calls[trace.ops[op].call].collective;
  const Context& context = trace.contexts[trace.ops[op].context];
  const Group* group = collective.group == kNone ? nullptr : &trace.groups[collective.group];
  std::ranges::minmax_result<int> ends{0, trace.world_size - 1};
  const bool is_message =
      collective.kind == CollectiveKind::kSend || collective.kind == CollectiveKind::kRecv;
  if (is_message && collective.peer >= 0) {
    ends = std::ranges::minmax({trace.rank, collective.peer});
  } else if (group != nullptr && !group->ranks.empty()) {
    ends = std::ranges::minmax(group->ranks);
  }
  return {.kind = collective.kind,
          .axis = group != nullptr ? spell_group(*group) : "world",
          .group_size = group != nullptr ? static_cast<int>(group->ranks.size()) : trace.world_size,
          .phase = context.phase,
          .implicit = implicit_cause(trace, op) != kNone,
          .count = 1,
          .bytes = collective.bytes,
          .location = trace.location_of_frame(context.frame),
          .module = context.module == kNone ? "" : trace.modules[context.module].path,
          .agent = context.agent,
          .first_rank = ends.min,
          .last_rank = ends.max,
          .bare_axis = group != nullptr ? spell_bare_group(*group) : "world",
          .in_library = lies_in_a_library(trace, context.module)};
}

CollectiveSummary summarize_collective(const Trace& trace, Id op, const StepParts& parts) {
  CollectiveSummary call = summarize_collective(trace, op);
  call.after_loop = parts.part_of(op) == StepParts::Part::kAfterLoop;
  call.phase = call.after_loop || parts.is_in_step(op) ? parts.phase_of(op) : Phase::kSetup;
  return call;
}

std::vector<CollectiveSummary> summarize_collectives(const Trace& trace, const StepParts& parts) {
  const std::vector<Id> calls = collectives_in(trace);
  std::set<std::pair<Location, CollectiveKind>> repeated;
  for (const Id op : calls) {
    if (!parts.is_in_step(op)) continue;
    repeated.emplace(trace.location_of(trace.ops[op]),
                     trace.calls[trace.ops[op].call].collective->kind);
  }
  Rows rows;
  for (const Id op : calls) {
    CollectiveSummary call = summarize_collective(trace, op, parts);
    const bool is_repeated = parts.part_of(op) == StepParts::Part::kWarmUp &&
                             repeated.contains({call.location, call.kind});
    if (!is_repeated && call.group_size > 1) rows.add(std::move(call));
  }
  return std::move(rows.summaries);
}

std::vector<CollectiveSummary> summarize_first_iteration(const Trace& trace) {
  const auto second = std::ranges::find(trace.facts, "warmed_up", &Fact::kind);
  const Id trained = end_of_training(trace);
  Rows rows;
  for (const Id op : collectives_in(trace)) {
    if (second != trace.facts.end() && op >= second->before && op < trained) continue;
    CollectiveSummary call = summarize_collective(trace, op);
    call.axis = call.bare_axis;
    call.in_library = false;
    rows.add(std::move(call));
  }
  return std::move(rows.summaries);
}

}  // namespace shardlens
