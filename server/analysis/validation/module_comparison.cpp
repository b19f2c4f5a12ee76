#include "server/analysis/validation/module_comparison.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/alignment.h"
#include "server/analysis/validation/skip_reasons.h"

namespace shardlens::validation {
namespace {

/// The unsharded module on one batch.
struct ReferenceRun {
  const Stages* stages;
  Dataflow dataflow;
  std::vector<std::vector<ReferenceValue>> outputs;
  Named<ReferenceValue> gradients;
  bool lacks_tangents;

  [[nodiscard]] Result::Term term(const ReferenceValue& value) const {
    return {&dataflow, dataflow.piece(value.moment), value.numbers};
  }
};

Place place_of_call(const Replica& replica, std::size_t call) {
  return replica.first().place_of_context(replica.module().calls.at(call).context);
}

bool is_unchanged(const Piece& now, const Piece& earlier) {
  return now.window == earlier.window && now.origins == earlier.origins &&
         now.sharding == earlier.sharding;
}

/// With several calls, backward ops cannot be told apart by their order.
Scope scope_of_module(const Dataflow& rank, const TopLevelModule& module, int outer_frames) {
  Scope scope{&rank, {}, outer_frames};
  for (const ModuleCall& call : module.calls) {
    std::ranges::copy(rank.nodes_in(call.ops), std::back_inserter(scope.nodes));
  }
  if (module.calls.size() > 1) return scope;
  Id last = 0;
  for (const auto& [name, gradient] : module.gradients) {
    for (const Id origin : rank.piece(gradient).origins) last = std::max(last, origin);
  }
  for (const Id node : rank.nodes_in({module.calls.front().ops.end, rank.recording().ops.end})) {
    const Context& context = rank.context(node);
    if (node <= last && context.phase == Phase::kBackward &&
        module.modules.contains(context.module)) {
      scope.nodes.push_back(node);
    }
  }
  return scope;
}

class ModuleComparison {
 public:
  ModuleComparison(ReferenceKind kind, const Values& values) : kind_(kind), values_(values) {}

  void run_reference(const Stages& stages, const std::function<Host(const Replica&)>& host_of) {
    const Replica& last = stages.back();
    const std::vector<ModuleCall>& calls = last.module().calls;
    for (const Replica& stage : stages) {
      if (stage.module().calls.size() != calls.size()) {
        throw Incomparable("its stages do not run equally often");
      }
    }
    std::vector<ReferenceCall> given;
    for (std::size_t call = 0; call < calls.size(); ++call) {
      given.push_back({changed_members(stages, call), whole_inputs(stages.front(), call)});
    }
    const Host host = host_of(stages.front());
    auto outputs = values_.backend().reference_forward(host.program, host.module, kind_, given);
    std::vector<std::map<int, Numbers>> tangents(calls.size());
    bool lacks_tangents = false;
    for (std::size_t call = 0; call < calls.size(); ++call) {
      if (outputs.at(call).size() != calls[call].outputs.size()) {
        throw Incomparable("it returns another number of tensors there");
      }
      for (const auto& [position, arrivals] : calls[call].tangents) {
        auto tangent = whole_tangent(last, call, position, outputs[call].at(position).numbers);
        lacks_tangents = lacks_tangents || !tangent;
        if (tangent) tangents[call].emplace(position, std::move(*tangent));
      }
    }
    auto [gradients, recording] = values_.backend().reference_backward(host.program, tangents);
    runs_.push_back({&stages, Dataflow(std::move(recording)), std::move(outputs),
                     std::move(gradients), lacks_tangents});
  }

  Judgement judge() {
    const std::string& name = runs_.front().stages->front().module().class_name;
    Judgement judgement{kind_, fmt::format("`{}`", name)};
    std::vector<Result> results;
    for (const ReferenceRun& run : runs_) add_outputs(run, results);
    for (const ReferenceRun& run : runs_) {
      for (const Replica& stage : *run.stages) add_gradients(run, stage, results, judgement);
    }
    const auto explain = [this](const Result& result, const Match& match) {
      return this->explain(result, match);
    };
    judge_results(results, values_, explain, judgement);
    return judgement;
  }

 private:
  [[nodiscard]] Named<Numbers> changed_members(const Stages& stages, std::size_t call) const {
    Named<Numbers> members;
    for (const Replica& stage : stages) {
      const std::vector<ModuleCall>& calls = stage.module().calls;
      const Dataflow& rank = stage.first();
      for (const auto& [name, moment] : calls[call].members) {
        const Moment* earlier = call > 0 ? find_named(calls[call - 1].members, name) : nullptr;
        if (earlier != nullptr && is_unchanged(rank.piece(moment), rank.piece(*earlier))) continue;
        std::optional<Numbers> whole = values_.whole(stage.member(call, name));
        if (!whole) {
          throw Incomparable(fmt::format("`{}` is no DTensor, and differs between ranks", name));
        }
        members.emplace_back(name, std::move(*whole));
      }
    }
    return members;
  }

  [[nodiscard]] std::vector<Numbers> whole_inputs(const Replica& replica, std::size_t call) const {
    std::vector<Numbers> inputs;
    for (std::size_t i = 0; i < replica.module().calls[call].inputs.size(); ++i) {
      const std::optional<Sharding> sharding = input_sharding(replica, call, i, values_);
      auto whole = sharding ? values_.whole(replica.input(call, i), *sharding) : std::nullopt;
      if (!whole) throw Incomparable("the ranks' inputs do not make up one tensor");
      inputs.push_back(std::move(*whole));
    }
    return inputs;
  }

  /// It is sharded as the output is; each term of a sum gets all of it.
  [[nodiscard]] std::optional<Numbers> whole_tangent(const Replica& replica, std::size_t call,
                                                     int position, const Numbers& output) const {
    const std::optional<Match> match = values_.match(replica.output(call, position), output, true);
    const bool is_sharded = match && match->sharding.axes.front().kind == Placement::Kind::kShard;
    std::vector<Numbers> arrivals;
    for (std::size_t i = 0; i < replica.module().calls[call].tangents.at(position).size(); ++i) {
      const Pieces pieces = replica.tangent(call, position, i);
      auto whole = is_sharded && first_piece(pieces).sharding == nullptr
                       ? values_.whole(pieces, match->sharding)
                       : values_.whole(pieces);
      if (!whole || whole->shape != output.shape) return std::nullopt;
      arrivals.push_back(std::move(*whole));
    }
    return total_of(std::move(arrivals));
  }

  static void add_outputs(const ReferenceRun& run, std::vector<Result>& results) {
    const Replica& last = run.stages->back();
    for (std::size_t call = 0; call < run.outputs.size(); ++call) {
      for (std::size_t position = 0; position < run.outputs[call].size(); ++position) {
        results.push_back({.subject = fmt::format("the output of `{}`", last.module().class_name),
                           .place = place_of_call(last, call),
                           .pieces = last.output(call, position),
                           .terms = {run.term(run.outputs[call][position])},
                           .may_be_partial = true});
      }
    }
  }

  void add_gradients(const ReferenceRun& run, const Replica& stage, std::vector<Result>& results,
                     Judgement& judgement) {
    const TopLevelModule& module = stage.module();
    const Place place = place_of_call(stage, 0);
    for (const auto& [name, member] : module.calls.front().members) {
      Result result{fmt::format("the gradient of `{}`", name), place, {}, {}, name};
      if (find_named(module.gradients, name) == nullptr &&
          find_named(module.final_gradients, name) == nullptr) {
        if (find_named(run.gradients, name) != nullptr && judgement.gaps.empty()) {
          judgement.gaps.push_back({result.subject, "none arrived", place});
        }
        continue;
      }
      result.pieces = stage.gradient(name);
      if (find_named(run.gradients, name) != nullptr) {
        judgement.parameters.emplace(stage.first().rank(), stage.first().piece(member).storage);
      }
      if (!listed_.emplace(name, ranks_of(result.pieces)).second) continue;
      add_terms(find_named(module.averaged, name), result);
      if (!result.terms.empty()) results.push_back(std::move(result));
    }
  }

  /// A gradient sums up the batches of all the ranks that share its parameter.
  void add_terms(const TopLevelModule::Averaging* averaging, Result& result) const {
    const auto shares = [&](int rank) {
      return result.pieces.contains(rank) ||
             (averaging != nullptr && std::ranges::count(averaging->ranks, rank) > 0);
    };
    const auto has_a_sharer = [&](const Replica& stage) {
      return std::ranges::any_of(stage.ranks, shares);
    };
    std::vector<Numbers> terms;
    for (const ReferenceRun& run : runs_) {
      const ReferenceValue* gradient = find_named(run.gradients, *result.gradient_of);
      if (gradient == nullptr || std::ranges::none_of(*run.stages, has_a_sharer)) continue;
      result.terms.push_back(run.term(*gradient));
      terms.push_back(gradient->numbers);
    }
    if (averaging != nullptr) {
      result.divisor = averaging->divisor;
    } else if (terms.size() > 1 && first_piece(result.pieces).sharding != nullptr) {
      // Where the script itself reduces over the batches, it may take their sum or their mean.
      const auto count = static_cast<double>(terms.size());
      const auto match = values_.match(result.pieces, total_of(std::move(terms)), false);
      const double halfway = (1 - (1 / count)) / 2;
      if (match && match->comparison.error > halfway && match->comparison.factor < 1 - halfway) {
        result.divisor = count;
      }
    }
  }

  [[nodiscard]] Explanation explain(const Result& result, const Match& match) const {
    const ReferenceRun& run = *std::ranges::find_if(runs_, [&](const ReferenceRun& other) {
      return &other.dataflow == result.terms.front().reference;
    });
    const auto holder = std::ranges::find_if(*run.stages, [&](const Replica& stage) {
      return result.pieces.contains(stage.ranks.front()) &&
             (!result.gradient_of || member_names(stage.module()).contains(*result.gradient_of));
    });
    const Replica& stage = holder == run.stages->end() ? run.stages->back() : *holder;
    const Dataflow& rank = stage.first();
    std::string reason = reason_to_skip_module(rank, stage.module());
    if (reason.empty() && result.gradient_of) reason = gradient_reason(run, stage, result, match);
    if (reason.empty()) reason = reason_to_skip_own_inputs(rank, stage.module(), stage.ranks);
    if (!reason.empty()) return reason;

    std::vector<Scope> scopes;
    const int outer_frames = rank.depth(place_of_call(stage, 0).frame);
    for (const int member : stage.ranks) {
      scopes.push_back(
          scope_of_module(stage.all->at(member), stage.module_on(member), outer_frames));
    }
    const auto own = result.pieces.find(rank.rank());
    const auto origins = own == result.pieces.end() ? std::vector<Id>() : own->second.origins;
    const Trail trail = follow_back(origins, match, Alignment(scopes, &run.dataflow), values_);
    return first_divergence(trail, rank, result, match, kind_);
  }

  static std::string gradient_reason(const ReferenceRun& run, const Replica& stage,
                                     const Result& result, const Match& match) {
    if (run.lacks_tangents) return "the ranks compute different losses from one output";
    std::string reason =
        reason_to_skip_gradient(stage.first(), stage.module(), *result.gradient_of);
    const auto size = static_cast<double>(stage.ranks.size());
    const bool adds_up = size > 1 && std::abs((match.comparison.factor / size) - 1) < 0.02;
    if (reason.empty() && adds_up && communicates_by_hand(stage.first(), stage.module())) {
      return "the ranks feed in equal batches, which may be meant to add up";
    }
    return reason;
  }

  ReferenceKind kind_;
  const Values& values_;
  std::deque<ReferenceRun> runs_;
  std::set<std::pair<std::string, std::vector<int>>> listed_;  ///< Gradients, with their ranks.
};

}  // namespace

Judgement compare_module(const std::vector<Stages>& batches, ReferenceKind kind,
                         const std::function<Host(const Replica&)>& host_of, const Values& values) {
  ModuleComparison comparison(kind, values);
  for (const Stages& stages : batches) comparison.run_reference(stages, host_of);
  return comparison.judge();
}

}  // namespace shardlens::validation
