#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/cost.h"
#include "server/analysis/evidence.h"
#include "server/analysis/fixes.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

constexpr std::int64_t kWarningBytes = 1 << 20;

/// The implicit collectives of one kind, axis and phase at one place.
struct Site {
  CollectiveSummary first;
  std::int64_t count = 0;
  std::int64_t bytes = 0;
  std::int64_t largest = 0;
  Id cause = kNone;           ///< The op on DTensors, at its first call.
  Id redistribution = kNone;  ///< Of its operand; none when the op communicates by itself.
  bool uniform = true;        ///< Every call redistributes to the same placements.
};

Id redistribution_around(const Trace& trace, Id op, Id cause) {
  Id found = kNone;
  for (Id outer = trace.ops[op].parent; outer != cause; outer = trace.ops[outer].parent) {
    found = trace.ops[outer].input_count == 1 && trace.ops[outer].output_count == 1 ? outer : found;
  }
  return found;
}

const TensorType& result_type(const Trace& trace, Id redistribution) {
  return trace.type_of(trace.outputs(trace.ops[redistribution])[0]);
}

/// The operand of the site's op that is redistributed.
Id moved_operand(const Trace& trace, const Site& site) {
  const Id moved = trace.inputs(trace.ops[site.redistribution])[0];
  for (const Id operand : trace.inputs(trace.ops[site.cause])) {
    if (trace.values[operand].local == trace.values[moved].local) {
      return operand;
    }
  }
  return moved;
}

std::optional<Fix> make_explicit(const Trace& trace, const Site& site, const Sources& sources) {
  const Id operand = moved_operand(trace, site);
  const Location& place = site.first.location;
  const syntax::Node expression = sources.node(place);
  if (!site.uniform || !trace.calls[trace.ops[site.cause].call].writes.empty() ||
      site.first.phase == Phase::kBackward || expression.parent().field("left") == expression) {
    return std::nullopt;
  }
  // The latest part of the expression that held the operand.
  auto sighting = std::ranges::upper_bound(trace.sightings, site.cause, {}, &Sighting::before);
  while (sighting != trace.sightings.begin() &&
         std::prev(sighting)->before >= trace.values[operand].before) {
    --sighting;
    if (sighting->subject != Sighting::Subject::kValue || sighting->id != operand ||
        !sighting->label.empty()) {
      continue;
    }
    const Location held = trace.location_of_range(sighting->range);
    if (held.file != place.file || held == place || !place.range.contains(held.range)) {
      continue;
    }
    Fix fix{.title = "Make the redistribution explicit"};
    const auto list = spell_placement_list(sources, place.file,
                                           result_type(trace, site.redistribution).placements, fix);
    const auto edit =
        list ? call_on(sources, held, fmt::format("redistribute(placements={})", *list))
             : std::nullopt;
    if (edit) {
      fix.edits.push_back(*edit);
      return fix;
    }
  }
  return std::nullopt;
}

Diagnostic report(const Trace& trace, const Site& site, int all_steps, const Sources& sources) {
  const bool once = site.first.phase == Phase::kSetup;
  const int steps = site.first.is_in_step() ? all_steps : 1;
  const bool moves_operand = site.redistribution != kNone;
  Diagnostic diagnostic{
      .severity = moves_operand && !once && site.largest >= kWarningBytes ? Severity::kWarning
                                                                          : Severity::kNote,
      .message =
          fmt::format("{}`{}` causes an implicit {} on `{}`: {}{}",
                      site.first.phase == Phase::kBackward ? "in the backward pass, " : "",
                      operator_name(trace.calls[trace.ops[site.cause].call]),
                      spell(site.first.kind), site.first.axis, spell_bytes(site.bytes / steps),
                      site.first.is_in_step() ? " a step" : ""),
      .location = site.first.location};
  if (site.count > steps) {
    diagnostic.message += fmt::format(", in {} calls", site.count / steps);
  }
  if (!moves_operand) {
    diagnostic.label = "the operator's own sharding rule communicates";
    return diagnostic;
  }
  const Id operand = moved_operand(trace, site);
  diagnostic.label =
      fmt::format("{} is {}, and has to be {}", name_of(trace, sources, operand, "an operand"),
                  spell_placements_on_axes(trace, trace.type_of(operand)),
                  spell_placements_on_axes(trace, result_type(trace, site.redistribution)));
  relate(diagnostic, origin_of(trace, operand), "it gets its placement here");
  const auto& placements = trace.type_of(operand).placements;
  if (std::ranges::count(placements, "norm", &Placement::reduce) > 0) {
    diagnostic.label = "the norms of the shards are combined";
    return diagnostic;
  }
  const bool pending_gradient =
      site.first.phase == Phase::kOptimizer &&
      std::ranges::count(placements, Placement::Kind::kPartial, &Placement::kind) > 0;
  diagnostic.help = {pending_gradient && site.count > steps
                         ? "a `Partial` gradient is reduced again for each use: `redistribute` it "
                           "once, after the backward pass"
                         : "shard it so that the operator needs no communication, or call "
                           "`redistribute` to show that this is meant"};
  if (auto fix = make_explicit(trace, site, sources)) {
    diagnostic.fixes.push_back(std::move(*fix));
  }
  return diagnostic;
}

void find_implicit_collective(const Evidence& evidence, Findings& findings) {
  std::set<std::tuple<Location, CollectiveKind, Phase>> reported;
  for (const Trace* trace : evidence.ranks()) {
    std::map<std::tuple<Location, CollectiveKind, Phase, std::string>, Site> sites;
    const StepParts parts(*trace);
    for (Id op = 0; op < std::ssize(trace->ops); ++op) {
      const Id cause =
          trace->calls[trace->ops[op].call].collective ? implicit_cause(*trace, op) : kNone;
      // The first random op on a GPU mesh broadcasts the generator's state.
      if (cause == kNone || trace->calls[trace->ops[cause].call].kind == Call::Kind::kRandom) {
        continue;
      }
      const CollectiveSummary call = summarize_collective(*trace, op, parts);
      if (parts.part_of(op) == StepParts::Part::kWarmUp ||
          reported.contains({call.location, call.kind, call.phase})) {
        continue;
      }
      const Id redistribution = redistribution_around(*trace, op, cause);
      Site& site =
          sites
              .try_emplace({call.location, call.kind, call.phase, call.axis},
                           Site{.first = call, .cause = cause, .redistribution = redistribution})
              .first->second;
      // An evaluation adds nothing to what the same line costs in a step.
      if (call.after_loop != site.first.after_loop) {
        continue;
      }
      ++site.count;
      site.bytes += call.bytes;
      site.largest = std::max(site.largest, call.bytes);
      site.uniform = site.uniform && redistribution != kNone && site.redistribution != kNone &&
                     result_type(*trace, redistribution).placements ==
                         result_type(*trace, site.redistribution).placements;
    }
    for (const auto& [key, site] : sites) {
      reported.emplace(site.first.location, site.first.kind, site.first.phase);
      findings.push_back(report(*trace, site, parts.steps, evidence.sources()));
    }
  }
}

}  // namespace

const Rule kImplicitCollective{
    .name = "implicit-collective",
    .severity = Severity::kWarning,
    .severity_note = "warning from 1 MiB a call after set-up, else note",
    .summary = "an operator communicates without being asked to",
    .explanation = R"(When an operator cannot work on its operands as they lie, DTensor
redistributes them silently. Slicing a sharded dimension gathers the whole tensor, and a
nonlinear function of a `Partial` tensor all-reduces it. A collective of the backward pass is
shown on the forward expression that causes it.)",
    .bad = R"py(
x = distribute_tensor(torch.randn(64, 8), mesh, [Shard(0)])
y = x[:-1]
)py",
    .good = R"py(
x = distribute_tensor(torch.randn(64, 8), mesh, [Shard(0)])
y = x.redistribute(placements=[Replicate()])[:-1]
)py",
    .check = find_implicit_collective,
};

}  // namespace shardlens::rules
