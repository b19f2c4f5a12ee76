#include "server/analysis/validation/update_proof.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/operators.h"
#include "server/analysis/validation/parameters.h"

namespace shardlens::validation {
namespace {

/// A rank's part of a module's parameter.
struct Gradient {
  const Dataflow* rank = nullptr;
  const ModuleOnRanks* module = nullptr;
  int stage = 0;
  std::string name;
  Piece parameter;
  Piece compared;  ///< After backward.
  Piece last;      ///< As the optimizer sees it.
  double parameter_norm = 0, compared_norm = 0, last_norm = 0;
};

/// How many ranks lie before one in its pipeline.
int stage_of(const Ranks& ranks, int rank) {
  int stage = 0;
  for (; stage < std::ssize(ranks); ++stage) {
    const std::vector<TopLevelModule>& modules = ranks.at(rank).recording().modules;
    if (modules.empty() || modules.front().calls.empty()) break;
    rank = sender_of(ranks[rank], modules.front().calls.front());
    if (rank < 0) break;
  }
  return stage;
}

std::vector<Gradient> gradients_of(const Ranks& ranks, const std::vector<ModuleOnRanks>& modules) {
  std::vector<Gradient> gradients;
  for (const ModuleOnRanks& copies : modules) {
    for (const auto& [number, position] : copies) {
      const Dataflow& rank = ranks.at(number);
      const TopLevelModule& module = rank.recording().modules.at(position);
      const int stage = stage_of(ranks, number);
      for (const auto& [name, member] : module.calls.front().members) {
        const Moment* compared = find_named(module.gradients, name);
        const Moment* last = find_named(module.final_gradients, name);
        if (compared == nullptr && last == nullptr) continue;
        gradients.push_back({&rank, &copies, stage, name, rank.piece(member),
                             rank.piece(*(compared != nullptr ? compared : last)),
                             rank.piece(*(last != nullptr ? last : compared))});
      }
    }
  }
  return gradients;
}

/// The nodes that `origins` come from, after the last of a rank's gradients was as `which` says.
std::set<Id> nodes_after(const Dataflow& rank, const std::vector<Id>& origins,
                         const std::vector<Gradient>& gradients, Piece Gradient::* which) {
  Id last = kNone;
  for (const Gradient& gradient : gradients) {
    const std::vector<Id>& own = (gradient.*which).origins;
    if (gradient.rank == &rank && !own.empty()) last = std::max(last, own.back());
  }
  return rank.ancestors(origins, [last](Id node) { return node <= last; });
}

/// Ops on DTensors have been compared with the same on full tensors, and plain ones are replicas.
bool means_the_same_everywhere(const Dataflow& rank, Id id) {
  const Node& node = rank[id];
  if (!rank.context(id).agent.empty()) return true;
  if (node.name != kToLocal) return node.collective() == nullptr;
  const Trace& trace = rank.trace();
  return std::ranges::all_of(
      trace.type_of(trace.inputs(trace.ops[node.op])[0]).placements,
      [](const Placement& placement) { return placement.kind == Placement::Kind::kReplicate; });
}

/// A schedule scales a pipeline's gradients, and a script adds up those of a tied weight and clips.
class StageGradients {
 public:
  StageGradients(std::vector<Gradient> gradients, const Values& values)
      : gradients_(std::move(gradients)),
        values_(values),
        tolerance_(std::max(kLeastTolerance, values.backend().tolerance(values.precision()))) {
    std::vector<Numbers> tensors;
    for (const Gradient& each : gradients_) {
      tensors.insert(tensors.end(),
                     {values[each.parameter], values[each.compared], values[each.last]});
    }
    const std::vector<Magnitude> found = values.backend().magnitudes(tensors);
    for (auto next = found.begin(); Gradient& each : gradients_) {
      for (double* norm : {&each.parameter_norm, &each.compared_norm, &each.last_norm}) {
        *norm = next++->norm;
      }
    }
  }

  /// All must be one multiple of those that were compared.
  Judgement judge(const Ranks& ranks) {
    std::vector<std::pair<const Gradient*, double>> factors;
    std::set<double> norms;
    for (const Gradient& gradient : gradients_) {
      if (gradient.compared_norm == 0 && gradient.last_norm == 0) continue;
      const std::optional<double> factor = factor_of(gradient);
      if (!factor) return changed(gradient);
      factors.emplace_back(&gradient, *factor);
      norms.insert(gradient.last_norm);
    }
    if (factors.empty()) return {};
    const auto factor = [](const auto& each) { return each.second; };
    const auto [least, most] = std::ranges::minmax(factors, {}, factor);
    if (are_close(least.second, most.second)) {
      double total = 0;
      for (const double norm : norms) total = std::hypot(total, norm / most.second);
      const std::optional<Gap> gap = gap_in_clipping(ranks, total);
      return gap ? Judgement{.gaps = {*gap}} : Judgement{};
    }
    // One layer may be meant to learn more slowly, but hardly a stage or by a number of ranks.
    const bool is_by_stage = std::ranges::all_of(factors, [&](const auto& each) {
      return each.first->rank != least.first->rank || are_close(each.second, least.second);
    });
    const Comparison comparison = values_.backend().compare(
        values_[least.first->last],
        total_of({values_[least.first->last]}, least.second / most.second), values_.precision(),
        {});
    if (!is_by_stage && ranks_factor(comparison, ranks.size()) == 0) return changed(*least.first);
    return {.divergence =
                Divergence{"unsharded",
                           last_place(*least.first),
                           least.first->rank->rank(),
                           comparison,
                           "",
                           {{"reference", spell(ReferenceKind::kModule)},
                            {"subject", fmt::format("the gradient of `{}`", least.first->name)},
                            {"cause", std::string("stage_scale")}}}};
  }

 private:
  static constexpr double kLeastTolerance = 1e-3;

  [[nodiscard]] bool are_close(double one, double other) const {
    return std::abs(one - other) <= tolerance_ * other;
  }

  static Place last_place(const Gradient& gradient) {
    const std::vector<Id>& origins = gradient.last.origins;
    return origins.empty() ? Place() : gradient.rank->place(origins.back());
  }

  static Judgement changed(const Gradient& gradient) {
    return {.gaps = {{fmt::format("the gradient of `{}`", gradient.name),
                      "after backward it is changed in another way than the other stages' are",
                      last_place(gradient)}}};
  }

  /// Tied weights and data-parallel replicas start with equal numbers.
  [[nodiscard]] std::optional<double> factor_of(const Gradient& own) const {
    std::map<double, Numbers> terms = {{own.compared_norm, values_[own.compared]}};
    bool has_replica = false;
    const bool is_drawn = is_drawn_or_loaded(*own.rank, own.parameter);
    for (const Gradient& other : gradients_) {
      const bool is_replica =
          other.module == own.module && other.stage == own.stage && other.name == own.name;
      if (other.parameter_norm == own.parameter_norm && other.rank != own.rank &&
          other.compared.local->shape == own.compared.local->shape &&
          (is_drawn || (is_replica && own.parameter.sharding == nullptr)) &&
          terms.emplace(other.compared_norm, values_[other.compared]).second) {
        has_replica = has_replica || is_replica;
      }
    }
    std::vector<Numbers> all;
    for (const auto& [norm, numbers] : terms) all.push_back(numbers);
    if (const auto factor = factor_to(own, total_of(std::move(all)))) return factor;
    return has_replica ? std::nullopt : factor_to(own, values_[own.compared]);
  }

  [[nodiscard]] std::optional<double> factor_to(const Gradient& own, const Numbers& base) const {
    Backend& backend = values_.backend();
    const double factor = own.last_norm / backend.magnitudes({base}).at(0).norm;
    const bool agrees =
        std::isfinite(factor) && factor > 0 && base.shape == own.last.local->shape &&
        !backend.compare(values_[own.last], total_of({base}, 1 / factor), values_.precision(), {})
             .differs();
    return agrees ? std::optional(factor) : std::nullopt;
  }

  /// A number that scales the gradients must come from the norm of all of them, which is `total`
  /// before any division by the micro-batches or the ranks.
  [[nodiscard]] std::optional<Gap> gap_in_clipping(const Ranks& ranks, double total) const {
    std::map<const Dataflow*, std::vector<Id>> scalars;
    std::vector<Piece> wanted;
    for (const Dataflow& rank : ranks) {
      std::vector<Id> origins;
      for (const Gradient& each : gradients_) {
        if (each.rank == &rank && each.last.local->elements() > 1) {
          std::ranges::copy(each.last.origins, std::back_inserter(origins));
        }
      }
      for (const Id node : nodes_after(rank, origins, gradients_, &Gradient::compared)) {
        const std::vector<Piece>& outputs = rank[node].outputs;
        if (outputs.size() == 1 && outputs[0].local->elements() == 1 &&
            is_floating(*outputs[0].local) && !rank[node].inputs.empty()) {
          scalars[&rank].push_back(node);
          wanted.push_back(outputs[0]);
        }
      }
    }
    if (wanted.empty()) return std::nullopt;
    Values found = values_.fresh();
    found.execute(wanted);
    double most = 0;
    for (const Dataflow& rank : ranks) {
      for (const TopLevelModule& module : rank.recording().modules) {
        most = std::max(most, static_cast<double>(module.calls.size() * ranks.size()));
      }
    }
    const auto is_the_norm = [&](const Magnitude& magnitude) {
      const double count = total / magnitude.norm;
      return std::round(count) >= 1 && count < most + 1 &&
             std::abs(count - std::round(count)) <= tolerance_ * count;
    };
    std::optional<Gap> gap;
    for (const auto& [rank, nodes] : scalars) {
      std::vector<Numbers> exchanged;
      bool has_met = false;
      for (const Id node : nodes) {
        has_met = has_met || (*rank)[node].collective() != nullptr;
        if (has_met) exchanged.push_back(found[(*rank)[node].outputs[0]]);
      }
      if (!gap && std::ranges::none_of(values_.backend().magnitudes(exchanged), is_the_norm)) {
        gap = {"the update",
               "the gradients are scaled by a number that is not the norm of all stages'",
               rank->place(nodes.back())};
      }
    }
    found.release();
    return gap;
  }

  std::vector<Gradient> gradients_;
  const Values& values_;
  double tolerance_;
};

}  // namespace

Judgement judge_updates(const Ranks& ranks, const std::vector<ModuleOnRanks>& modules,
                        const Values& values, bool is_pipeline) {
  const std::vector<Gradient> gradients = gradients_of(ranks, modules);
  bool has_later_steps = false;
  for (const Dataflow& rank : ranks) {
    std::vector<Id> results;
    for (const Parameter* parameter : parameters_of(rank)) {
      if (!is_updated(rank, *parameter)) continue;
      const Update& update = parameter->updates.front();
      const auto is_it = [&](const Gradient& each) {
        return each.rank == &rank &&
               (update.gradient ? each.last.window == rank.piece(*update.gradient).window &&
                                      each.last.origins == rank.piece(*update.gradient).origins
                                : parameter->name.ends_with(each.name));
      };
      const bool is_trained = update.gradient || parameter->kind != Parameter::Kind::kHeld;
      if (is_trained && std::ranges::none_of(gradients, is_it)) {
        return {.gaps = {{"the update of " + spell_parameter(rank, *parameter),
                          "its gradient is not one of those that were compared"}}};
      }
      std::ranges::copy(rank.piece(update.result).origins, std::back_inserter(results));
      has_later_steps = has_later_steps || parameter->updates.size() > 1;
    }
    const auto from = is_pipeline ? &Gradient::last : &Gradient::compared;
    for (const Id node : nodes_after(rank, results, gradients, from)) {
      if (!means_the_same_everywhere(rank, node)) {
        return {.gaps = {{"the update", "the script works on the ranks' parts by hand",
                          rank.place(node)}}};
      }
    }
  }
  if (is_pipeline) {
    Judgement stages = StageGradients(gradients, values).judge(ranks);
    if (stages.divergence || !stages.gaps.empty()) return stages;
  }
  if (!has_later_steps) return {};
  return {.gaps = {{"the steps after the first", "modules are compared in the first step alone"}}};
}

}  // namespace shardlens::validation
