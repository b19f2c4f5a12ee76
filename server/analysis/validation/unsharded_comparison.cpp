#include "server/analysis/validation/unsharded_comparison.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/module_comparison.h"
#include "server/analysis/validation/operators.h"
#include "server/analysis/validation/pipeline_comparison.h"
#include "server/analysis/validation/run_failure.h"
#include "server/analysis/validation/script_comparison.h"
#include "server/analysis/validation/skip_reasons.h"
#include "server/analysis/validation/step_comparison.h"
#include "server/analysis/validation/update_proof.h"

namespace shardlens::validation {
namespace {

constexpr const char* kNameOne = "name the unsharded model with `reference`";

/// A `from_local` of something computed from shards, which no module's reference covers.
std::optional<Place> sharding_outside_modules(const Ranks& ranks) {
  for (const Dataflow& rank : ranks) {
    std::set<Id> inside;
    for (const TopLevelModule& module : rank.recording().modules) {
      for (const ModuleCall& call : module.calls) {
        for (const Id node : rank.nodes_in(call.ops)) inside.insert(node);
      }
    }
    const auto on_dtensors = [&rank](Id node) { return rank[node].on_dtensors; };
    for (Id node = 0; node < rank.size(); ++node) {
      const Context& context = rank.context(node);
      if (rank[node].name == kFromLocal && !inside.contains(node) && context.agent.empty() &&
          context.phase == Phase::kForward &&
          std::ranges::any_of(rank.ancestors(rank[node].parents), on_dtensors)) {
        return rank.place(node);
      }
    }
  }
  return std::nullopt;
}

bool has_messages(const Dataflow& rank) {
  return std::ranges::any_of(rank.nodes(),
                             [](const Node& node) { return node.is(CollectiveKind::kRecv); });
}

bool updates_parameters(const Dataflow& rank) {
  return std::ranges::any_of(rank.recording().parameters,
                             [&rank](const Parameter& each) { return is_updated(rank, each); });
}

bool has_gradients(const Dataflow& rank) { return !rank.recording().gradients.empty(); }

bool are_clean(const std::vector<Judgement>& judgements) {
  return !judgements.empty() && std::ranges::all_of(judgements, &Judgement::is_clean);
}

template <typename Compare>
Judgement attempt(ReferenceKind kind, const std::string& subject, Compare compare) {
  try {
    return compare();
  } catch (const Incomparable& error) {
    std::string reason = fmt::format("unsharded, {}", error.what());
    if (kind == ReferenceKind::kScript) {
      reason = fmt::format("on one rank, {}; {}", error.what(), kNameOne);
    } else if (kind == ReferenceKind::kFunction) {
      reason = fmt::format("against `reference`, {}", error.what());
    }
    return {.reference = kind, .subject = subject, .gaps = {{subject, reason}}};
  }
}

Host own_process(const Replica& replica) {
  return {replica.first().recording().program, replica.copies->at(replica.ranks.front())};
}

class UnshardedComparison {
 public:
  UnshardedComparison(const Ranks& ranks, const std::vector<ModuleOnRanks>& modules,
                      const Values& values, const Sources& sources)
      : ranks_(ranks),
        modules_(modules),
        values_(values),
        sources_(sources),
        is_pipeline_(!modules.empty() && std::ranges::any_of(ranks, has_messages)),
        has_updates_(std::ranges::any_of(ranks, updates_parameters)) {}

  std::vector<Judgement> against_the_script() {
    std::vector<Judgement> judgements;
    for (const ModuleOnRanks& module : modules_) {
      judgements.push_back(judge_module(module));
      if (judgements.back().divergence) return judgements;
    }
    note_uncompared_gradients(judgements);
    if (is_pipeline_ && are_clean(judgements)) {
      judgements.push_back(join_stages(ranks_, modules_, values_));
      if (judgements.back().divergence) return judgements;
    }
    if (has_updates_) return with_the_step(std::move(judgements));
    if (!are_clean(judgements) && std::ranges::any_of(ranks_, has_gradients)) {
      if (Judgement step = judge_step(false); step.is_clean()) return {std::move(step)};
    }
    return is_pipeline_ ? judgements : with_the_last_values(std::move(judgements));
  }

  std::vector<Judgement> against_the_function() {
    std::vector<Judgement> judgements = {judge_function()};
    if (!has_updates_ || !are_clean(judgements)) return judgements;
    const Judgement updates = judge_updates(ranks_, modules_, values_, is_pipeline_);
    if (!updates.divergence && updates.gaps.empty()) return judgements;
    return with_the_step(std::move(judgements));
  }

 private:
  /// A module's reference may give a parameter no gradient, if another module's gives it one.
  void note_uncompared_gradients(std::vector<Judgement>& judgements) const {
    for (std::size_t index = 0; index < modules_.size(); ++index) {
      const auto [rank, position] = *modules_[index].begin();
      const TopLevelModule& module = ranks_[rank].recording().modules.at(position);
      for (const auto& [name, member] : module.calls.front().members) {
        const std::pair parameter(rank, ranks_[rank].piece(member).storage);
        const auto has_it = [&](const Judgement& of) { return of.parameters.contains(parameter); };
        const bool has_gradient = find_named(module.gradients, name) != nullptr ||
                                  find_named(module.final_gradients, name) != nullptr;
        if (has_gradient && judgements[index].gaps.empty() &&
            std::ranges::none_of(judgements, has_it)) {
          judgements[index].gaps.push_back(
              {fmt::format("the gradient of `{}`", name), "the unsharded module gives it none"});
        }
      }
    }
  }

  /// Where the script is no reference on one rank, the step may follow from its modules.
  std::vector<Judgement> with_the_step(std::vector<Judgement> judgements) {
    const bool modules_agree = are_clean(judgements);
    Judgement step = judge_step(modules_agree);
    if (step.is_clean() || step.is_final) {
      std::erase_if(judgements, std::not_fn(&Judgement::is_clean));
    } else if (modules_agree && !step.divergence) {
      const Judgement updates = judge_updates(ranks_, modules_, values_, is_pipeline_);
      for (Gap& own : step.gaps) own.covered = updates.gaps.empty();
      if (is_pipeline_ && step.compared() == 0) step.gaps.clear();
      std::ranges::copy(updates.gaps, std::back_inserter(step.gaps));
      step.divergence = updates.divergence;
    }
    judgements.push_back(std::move(step));
    return judgements;
  }

  Judgement judge_step(bool modules_agree) {
    const RunAlone run = [this](const Given& given) {
      std::shared_ptr<const Dataflow> as_written = alone();
      if (given.results.empty() && given.memories.empty()) return as_written;
      Run again = values_.backend().record(RunKind::kAlone, as_written->trace().world_size, given);
      if (const std::optional<RunFailure> failure = find_failure(again)) {
        throw Incomparable("with the ranks' batches joined, " + failure->clause());
      }
      return std::make_shared<const Dataflow>(std::move(again.at(0)));
    };
    try {
      return compare_step(values_.backend(), ranks_, run, sources_, modules_agree);
    } catch (const Incomparable& error) {
      return {.gaps = {{"the step on one rank", error.what()}}};
    }
  }

  /// For a script that changes no parameter.
  std::vector<Judgement> with_the_last_values(std::vector<Judgement> judgements) {
    const bool all_clean = are_clean(judgements);
    const std::optional<Place> by_hand = sharding_outside_modules(ranks_);
    if (all_clean && inputs_depend_on_rank(ranks_)) {
      const char* reason = "it is outside the model, and the script's data depends on the rank";
      if (by_hand) {
        judgements.push_back({.gaps = {{"the tensor that is made of shards", reason, *by_hand}}});
      }
      return judgements;
    }
    Judgement script = attempt(ReferenceKind::kScript, "the script", [this] {
      return compare_script(values_.backend(), ranks_, *alone());
    });
    if (script.is_clean()) std::erase_if(judgements, std::not_fn(&Judgement::is_clean));
    if (script.is_clean() || script.divergence || !all_clean || by_hand) {
      judgements.push_back(std::move(script));
    }
    return judgements;
  }

  Judgement judge_function() {
    return attempt(ReferenceKind::kFunction, "the model", [&] {
      std::vector<Replica> replicas;
      for (const ModuleOnRanks& module : modules_) {
        std::ranges::move(find_replicas(ranks_, module, values_), std::back_inserter(replicas));
      }
      if (replicas.empty()) throw Incomparable("the script calls no sharded module");
      std::vector<Stages> batches = find_pipelines(replicas);
      const auto size_of = [](const Stages& stages) {
        std::size_t members = 0;
        for (const Replica& stage : stages) members += stage.module().calls.front().members.size();
        return members;
      };
      const ModuleOnRanks* largest = std::ranges::max_element(batches, {}, size_of)->front().copies;
      std::erase_if(batches,
                    [&](const Stages& stages) { return stages.front().copies != largest; });
      return compare_module(batches, ReferenceKind::kFunction, own_process, values_);
    });
  }

  Judgement judge_module(const ModuleOnRanks& module) {
    const auto [rank, position] = *module.begin();
    const std::string subject =
        fmt::format("`{}`", ranks_[rank].recording().modules[position].class_name);
    const auto against = [&](ReferenceKind kind, const std::function<Host(const Replica&)>& host) {
      return attempt(kind, subject, [&] {
        std::vector<Stages> batches;
        for (const Replica& own : find_replicas(ranks_, module, values_)) batches.push_back({own});
        return compare_module(batches, kind, host, values_);
      });
    };
    Judgement first = against(ReferenceKind::kModule, own_process);
    if (first.is_clean()) return first;
    Judgement second = against(ReferenceKind::kScriptModule,
                               [this](const Replica& replica) { return process_alone(replica); });
    const auto weight = [](const Judgement& judgement) {
      return std::tuple(judgement.is_clean(), judgement.divergence.has_value(),
                        judgement.compared());
    };
    return weight(second) > weight(first) ? second : first;
  }

  Host process_alone(const Replica& replica) {
    const Recording& recording = alone()->recording();
    const int position = own_process(replica).module;
    if (std::cmp_greater_equal(position, recording.modules.size()) ||
        recording.modules[position].calls.empty() ||
        member_names(recording.modules[position]) != member_names(replica.module())) {
      throw Incomparable("the script builds another module on one rank");
    }
    return {recording.program, position};
  }

  /// A script that insists on its world size may still take meshes of ones.
  std::shared_ptr<const Dataflow> alone() {
    if (!alone_ && alone_failure_.empty()) {
      for (const int size : std::set{1, static_cast<int>(ranks_.size())}) {
        Run run = values_.backend().record(RunKind::kAlone, size, {});
        const std::optional<RunFailure> failure = find_failure(run);
        if (!failure) return alone_ = std::make_shared<const Dataflow>(std::move(run.at(0)));
        if (alone_failure_.empty()) alone_failure_ = failure->clause();
      }
    }
    if (!alone_) throw Incomparable(alone_failure_);
    return alone_;
  }

  const Ranks& ranks_;
  const std::vector<ModuleOnRanks>& modules_;
  const Values& values_;
  const Sources& sources_;
  bool is_pipeline_;
  bool has_updates_;
  std::shared_ptr<const Dataflow> alone_;
  std::string alone_failure_;
};

}  // namespace

std::vector<Judgement> compare_with_unsharded(const Ranks& ranks,
                                              const std::vector<ModuleOnRanks>& modules,
                                              const Values& values, const Sources& sources,
                                              bool has_reference) {
  UnshardedComparison comparison(ranks, modules, values, sources);
  return has_reference ? comparison.against_the_function() : comparison.against_the_script();
}

}  // namespace shardlens::validation
