#include "server/analysis/validation/report.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/operators.h"
#include "server/trace/spellings.h"

namespace shardlens::validation {

void Report::add(std::string kind, Fields fields, const Place& place) {
  const Id frame = place.trace == nullptr ? kNone : copy_frame(*place.trace, place.frame);
  trace_.facts.push_back({.kind = std::move(kind), .frame = frame, .fields = std::move(fields)});
}

void Report::add(std::string kind, Fields fields, const Trace& source, const Location& location) {
  add(std::move(kind), std::move(fields));
  const auto file = std::ranges::find(source.files, location.file, &SourceFile::path);
  if (file == source.files.end()) return;
  trace_.facts.back().frame = add_frame(*file, location.range, "", kNone);
}

void Report::add(const Gap& gap) {
  add("not_validated", {{"subject", gap.subject}, {"reason", gap.reason}, {"covered", gap.covered}},
      gap.place);
}

void Report::add(const Divergence& divergence) {
  const Comparison& comparison = divergence.comparison;
  const Place& place = divergence.place;
  const bool finite = std::isfinite(comparison.error);
  Fields fields = {
      {"oracle", divergence.comparison_name},
      {"operation", spell_operation(divergence.operation)},
      {"module", place.module == kNone ? "" : place.trace->modules[place.module].path},
      {"phase", std::string(kPhaseNames.at(static_cast<std::size_t>(place.phase)))},
      {"rank", static_cast<double>(divergence.rank)},
      {"element", comparison.element.empty() ? "" : spell_shape(comparison.element)},
      {"expected", fmt::format("{:.6g}", comparison.expected)},
      {"found", fmt::format("{:.6g}", comparison.found)},
      {"finite", finite},
      {"error", finite ? comparison.error : 0},
      {"tolerance", comparison.tolerance},
      {"factor", finite ? comparison.factor : 0},
  };
  fields.insert(divergence.details.begin(), divergence.details.end());
  add("divergence", std::move(fields), place);
}

void Report::add(const Trace& rank, const Fact& fact) {
  Fields fields = fact.fields;
  fields["rank"] = static_cast<double>(rank.rank);
  add(fact.kind, std::move(fields), {&rank, fact.frame});
}

void Report::stop(std::string message, std::string help) {
  add("limit", {{"message", std::move(message)}, {"help", std::move(help)}});
  end(Trace::Ending::kStopped);
}

Id Report::copy_frame(const Trace& from, Id frame) {
  if (frame == kNone) return kNone;
  const Frame& original = from.frames.at(frame);
  const Id caller = copy_frame(from, original.caller);
  const SourceRange& range = from.ranges[original.range];
  return add_frame(from.files[range.file], range.range, original.function, caller);
}

Id Report::add_frame(const SourceFile& source, TextRange range, std::string function, Id caller) {
  auto file = std::ranges::find(trace_.files, source.path, &SourceFile::path);
  if (file == trace_.files.end()) file = trace_.files.insert(file, source);
  trace_.ranges.push_back({static_cast<Id>(file - trace_.files.begin()), range});
  trace_.frames.push_back({static_cast<Id>(trace_.ranges.size() - 1), std::move(function), caller});
  return static_cast<Id>(trace_.frames.size() - 1);
}

std::string spell(ReferenceKind kind) {
  constexpr std::array kNames = {"module", "script_module", "function", "script"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace shardlens::validation
