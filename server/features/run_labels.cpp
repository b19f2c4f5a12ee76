#include "server/features/run_labels.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <set>
#include <tuple>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/trace/notation.h"

namespace shardlens {
namespace {

constexpr std::size_t kMostListed = 3;
constexpr int kDeepestCaller = 4;

/// A module's path, cut at its first index: "blocks.", 3, ".attention".
struct NumberedPath {
  std::string_view before;
  std::string_view after;
  std::int64_t number = -1;
  std::string_view whole;

  auto operator<=>(const NumberedPath&) const = default;
};

NumberedPath cut_at_number(std::string_view path) {
  for (std::size_t begin = 0, end = 0; begin < path.size(); begin = end + 1) {
    end = std::min(path.find('.', begin), path.size());
    int number = 0;
    const auto [stop, error] = std::from_chars(path.data() + begin, path.data() + end, number);
    if (error == std::errc() && stop == path.data() + end) {
      return {path.substr(0, begin), path.substr(end), number, path};
    }
  }
  return {.before = path, .whole = path};
}

template <class Items>
std::string spell_few(const Items& items) {
  std::vector<std::string> listed(items.begin(), items.end());
  if (listed.size() <= kMostListed) return fmt::format("{}", fmt::join(listed, ", "));
  listed.resize(kMostListed - 1);
  return fmt::format("{} and {} more", fmt::join(listed, ", "), items.size() - listed.size());
}

std::vector<Id> modules_of(const Trace& trace, const HeldInstances& held) {
  std::set<Id> modules;
  for (const Id context : held.contexts) modules.insert(trace.contexts[context].module);
  modules.erase(kNone);
  return {modules.begin(), modules.end()};
}

std::string callers_of(const Trace& trace, const HeldInstances& held, const LineSpeller& spell_line,
                       int depth) {
  std::set<Id> ranges;
  for (const Id context : held.contexts) {
    Id frame = trace.contexts[context].frame;
    for (int up = 0; up < depth && frame != kNone; ++up) frame = trace.frames[frame].caller;
    if (frame != kNone) ranges.insert(trace.frames[frame].range);
  }
  std::vector<std::string> lines;
  for (const Id range : ranges) {
    std::string line = spell_line(trace.location_of_range(range));
    if (std::ranges::find(lines, line) == lines.end()) lines.push_back(std::move(line));
  }
  return spell_few(lines);
}

std::string steps_of(const Trace& trace, const HeldInstances& held) {
  std::set<int> steps;
  for (const Id context : held.contexts) steps.insert(trace.contexts[context].step);
  if (steps.size() != 1) return "";
  return *steps.begin() == 0 ? "up to the end of step 1"
                             : fmt::format("after step {}", *steps.begin());
}

std::string phases_of(const Trace& trace, const HeldInstances& held) {
  std::set<Phase> phases;
  for (const Id context : held.contexts) phases.insert(trace.contexts[context].phase);
  return phases.size() == 1 ? std::string(spell(*phases.begin())) : "";
}

std::string parameters_of(const Trace& trace, const HeldInstances& held) {
  if (held.roles.empty()) return "";
  const std::string& first = trace.roles[held.roles.front()].name;
  return held.roles.size() == 1 ? first
                                : fmt::format("{} and {} more", first, held.roles.size() - 1);
}

std::size_t count_distinct(const std::vector<std::string>& texts) {
  return std::set(texts.begin(), texts.end()).size();
}

}  // namespace

std::string spell_modules(const Trace& trace, const std::vector<Id>& modules) {
  std::vector<NumberedPath> paths;
  for (const Id id : modules) {
    const Module& module = trace.modules[id];
    paths.push_back(cut_at_number(module.path.empty() ? module.class_name : module.path));
  }
  std::ranges::sort(paths);
  paths.erase(std::unique(paths.begin(), paths.end()), paths.end());

  std::vector<std::string> runs;
  std::size_t listed = 0;
  while (listed < paths.size() && runs.size() < kMostListed) {
    const NumberedPath& first = paths[listed++];
    const NumberedPath* last = &first;
    while (listed < paths.size() &&
           std::tie(paths[listed].before, paths[listed].after) ==
               std::tie(first.before, first.after) &&
           paths[listed].number == last->number + 1) {
      last = &paths[listed++];
    }
    runs.push_back(last == &first ? std::string(first.whole)
                                  : fmt::format("{} to {}", first.whole, last->whole));
  }
  const std::size_t left = paths.size() - listed;
  return fmt::format("{}{}", fmt::join(runs, ", "),
                     left > 0 ? fmt::format(" and {} more", left) : "");
}

RunLabels label_runs(const Trace& trace, const LineSpeller& spell_line,
                     const std::vector<const HeldInstances*>& alternatives) {
  RunLabels labels{.each = std::vector<std::string>(alternatives.size())};
  // Adds one more way to tell them apart, if that is still needed and it helps.
  const auto refine = [&](std::string_view preposition,
                          const std::function<std::string(const HeldInstances&)>& describe) {
    const std::size_t distinct = count_distinct(labels.each);
    if (distinct == alternatives.size()) return;
    std::vector<std::string> refined = labels.each;
    for (std::size_t i = 0; i < alternatives.size(); ++i) {
      const std::string text = describe(*alternatives[i]);
      if (text.empty()) continue;
      refined[i] += fmt::format("{}{}{}", refined[i].empty() ? "" : ", ", preposition, text);
    }
    if (count_distinct(refined) > distinct) labels.each = std::move(refined);
  };

  refine("in ",
         [&](const HeldInstances& held) { return spell_modules(trace, modules_of(trace, held)); });
  const std::vector<Id> modules = modules_of(trace, *alternatives.front());
  if (count_distinct(labels.each) == 1 && modules.size() > 1) {
    labels.common = spell_modules(trace, modules);
  }
  for (int depth = 0; depth < kDeepestCaller; ++depth) {
    refine("called from ",
           [&](const HeldInstances& held) { return callers_of(trace, held, spell_line, depth); });
  }
  refine("", [&](const HeldInstances& held) { return steps_of(trace, held); });
  refine("during ", [&](const HeldInstances& held) { return phases_of(trace, held); });
  refine("", [&](const HeldInstances& held) { return parameters_of(trace, held); });
  bool first = true;
  if (count_distinct(labels.each) == 1) {
    refine("", [&](const HeldInstances& held) {
      const std::string times = held.count == 1 ? "once" : fmt::format("{} times", held.count);
      return (std::exchange(first, false) ? "at first, " : "later, ") + times;
    });
  }
  return labels;
}

std::string LineSpeller::operator()(const Location& location) const {
  const int line = line_now ? line_now(location) : location.range.begin.line;
  if (location.file == path) return fmt::format("line {}", line);
  return fmt::format("{}:{}", location.file.substr(location.file.rfind('/') + 1), line);
}

}  // namespace shardlens
