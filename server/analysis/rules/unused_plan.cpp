#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

constexpr std::size_t kPathsShown = 8;

/// "blocks.*.up" for "blocks.3.up".
std::string with_wildcards(std::string_view path) {
  std::string pattern;
  for (std::size_t begin = 0; begin < path.size();) {
    const std::size_t end = std::min(path.find('.', begin), path.size());
    const std::string_view part = path.substr(begin, end - begin);
    pattern += begin == 0 ? "" : ".";
    pattern += part.find_first_not_of("0123456789") == std::string_view::npos ? "*" : part;
    begin = end + 1;
  }
  return pattern;
}

std::string_view last_part(std::string_view path) { return path.substr(path.rfind('.') + 1); }

/// The one path that the key most likely means; empty when none is near, or several are.
std::string nearest_path(const std::string& key, const std::vector<std::string>& paths) {
  std::string nearest;
  int least = 0;
  bool alone = false;
  for (const std::string& path : paths) {
    const std::string_view name = last_part(path);
    const int in_name = edit_distance(last_part(key), name);
    const bool related = in_name <= std::ssize(name) / 2 || last_part(key).starts_with(name) ||
                         name.starts_with(last_part(key));
    const int distance = edit_distance(key, path) + in_name;
    if (related && (nearest.empty() || distance <= least)) {
      alone = nearest.empty() || distance < least;
      nearest = path;
      least = distance;
    }
  }
  return alone ? nearest : "";
}

/// The key as it is written: in the call, else in the nearest dictionary before it.
std::optional<syntax::StringLiteral> find_literal(const Sources& sources, const Location& call,
                                                  const std::string& key) {
  std::optional<syntax::StringLiteral> found;
  if (const syntax::Document* document = sources.document(call.file)) {
    for (const syntax::StringLiteral& literal : syntax::string_literals(*document)) {
      if (literal.plain && literal.dictionary_key && literal.text == key &&
          literal.range.begin < call.range.end) {
        found = literal;
      }
    }
  }
  return found;
}

Diagnostic report(const Location& call, const Fact& fact, const std::set<std::string>& taken,
                  const Sources& sources) {
  const std::string key = fact.text("key");
  const auto literal = find_literal(sources, call, key);
  Diagnostic diagnostic{
      .message = fmt::format("the plan's key `{}` matches no module, so its `{}` is not applied",
                             key, fact.text("style")),
      .location = literal ? Location{call.file, literal->range} : call};
  relate(diagnostic, call, "the plan is applied here");

  std::vector<std::string> paths;
  std::set<std::string> seen = taken;
  for (const std::string& module : fact.list("modules")) {
    std::string path = key.find('*') == std::string::npos ? module : with_wildcards(module);
    if (seen.insert(path).second) {
      paths.push_back(std::move(path));
    }
  }
  if (const std::string nearest = nearest_path(key, paths); !nearest.empty()) {
    diagnostic.help.push_back(fmt::format("did you mean `{}`?", nearest));
    if (literal && nearest.find_first_of("\"'\\\n") == std::string::npos) {
      diagnostic.fixes.push_back(
          {fmt::format("Change to \"{}\"", nearest), {{{call.file, literal->content}, nearest}}});
    }
  } else if (!paths.empty()) {
    const bool more = paths.size() > kPathsShown;
    paths.resize(std::min(paths.size(), kPathsShown));
    diagnostic.help.push_back(
        fmt::format("keys are relative to the module that is passed, which has `{}`{}",
                    fmt::join(paths, "`, `"), more ? " and more" : ""));
  }
  return diagnostic;
}

void find_unused_plan(const Evidence& evidence, Findings& findings) {
  if (!evidence.all_ranks_ended()) {
    return;
  }
  std::map<Location, std::set<std::string>> matched;
  std::map<std::pair<Location, std::string>, const Fact*> missed;
  for (const Trace* trace : evidence.ranks()) {
    for (const Fact& fact : trace->facts) {
      if (fact.kind == "plan_key" && fact.number("matches") > 0) {
        matched[trace->location_of_frame(fact.frame)].insert(fact.text("key"));
      } else if (fact.kind == "plan_key") {
        missed.try_emplace({trace->location_of_frame(fact.frame), fact.text("key")}, &fact);
      }
    }
  }
  for (const auto& [place, fact] : missed) {
    const std::set<std::string>& taken = matched[place.first];
    if (!taken.contains(place.second)) {
      findings.push_back(report(place.first, *fact, taken, evidence.sources()));
    }
  }
}

}  // namespace

const Rule kUnusedPlan{
    .name = "unused-plan",
    .severity = Severity::kWarning,
    .summary = "a parallel plan's key matches no module",
    .explanation = R"(`parallelize_module` passes over a key that names no submodule, and that
part of the model stays whole on every rank. A key is reported when it matches nothing in any
call from that line, on any rank: a plan may well serve several kinds of layers or pipeline
stages.)",
    .bad = R"py(
model = nn.ModuleDict({"up": nn.Linear(8, 16), "down": nn.Linear(16, 8)})
parallelize_module(model, mesh, {"up": ColwiseParallel(), "dwon": RowwiseParallel()})
)py",
    .good = R"py(
model = nn.ModuleDict({"up": nn.Linear(8, 16), "down": nn.Linear(16, 8)})
parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
)py",
    .check = find_unused_plan,
};

}  // namespace shardlens::rules
