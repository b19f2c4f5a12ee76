#include "server/analysis/collectives.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <string_view>
#include <tuple>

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

}  // namespace

std::string_view spell_time(const CollectiveSummary& collective) {
  return collective.after_loop ? "after loop" : spell(collective.phase);
}

Id end_of_training(const Trace& trace) {
  const auto all = static_cast<Id>(trace.ops.size());
  Id trained = all;
  while (trained > 0 && trace.contexts[trace.ops[trained - 1].context].phase != Phase::kBackward) {
    --trained;
  }
  const auto ended = std::ranges::find_if(trace.facts, [&](const Fact& fact) {
    return fact.before >= trained && fact.kind == "training_ended";
  });
  return ended == trace.facts.end() ? all : ended->before;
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
          .last_rank = ends.max};
}

std::vector<CollectiveSummary> summarize_collectives(const Trace& trace) {
  using Key = std::tuple<Location, CollectiveKind, std::string, Phase, bool, std::int64_t,
                         std::string, bool>;
  const Id trained = end_of_training(trace);
  std::map<Key, std::size_t> rows;
  std::vector<CollectiveSummary> summaries;
  for (Id op = 0; op < std::ssize(trace.ops); ++op) {
    if (!trace.calls[trace.ops[op].call].collective || trace.ops[op].failed) {
      continue;
    }
    CollectiveSummary one = summarize_collective(trace, op);
    one.after_loop = op >= trained && one.phase != Phase::kSetup;
    const auto [row, fresh] = rows.try_emplace({one.location, one.kind, one.axis, one.phase,
                                                one.implicit, one.bytes, one.agent, one.after_loop},
                                               summaries.size());
    if (fresh) {
      summaries.push_back(std::move(one));
    } else {
      CollectiveSummary& summary = summaries[row->second];
      ++summary.count;
      summary.module = generalize(summary.module, one.module);
    }
  }
  return summaries;
}

}  // namespace shardlens
