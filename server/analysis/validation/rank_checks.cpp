#include "server/analysis/validation/rank_checks.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/operators.h"

namespace shardlens::validation {
namespace {

using RankOperand = RankCheck::Operand;

RankOperand declared_operand(const Piece& piece, int source = -1) {
  return {piece, *piece.sharding, source};
}

/// As if every rank of the mesh held the whole.
Sharding replicated_on(Sharding mesh, Shape shape) {
  for (Axis& axis : mesh.axes) axis = {.size = axis.size};
  mesh.shape = std::move(shape);
  return mesh;
}

class RankPlanner {
 public:
  explicit RankPlanner(const Dataflow& rank) : rank_(rank), trace_(rank.trace()) {
    for (Id node = 0; node < rank.size(); ++node) {
      for (const Id value : trace_.inputs(trace_.ops[rank[node].op])) {
        last_use_[trace_.values[value].storage] = node;
      }
    }
  }

  std::vector<RankCheck> run() && {
    for (Id node = 0; node < rank_.size(); ++node) {
      if (!rank_[node].on_dtensors) continue;
      const bool is_boundary = rank_[node].call->kind == Call::Kind::kBoundary;
      RankCheck check = is_boundary ? of_boundary(node) : of_op(node);
      if (!check.operands.empty()) checks_.push_back(std::move(check));
      if (!is_boundary) follow_writes(node);
    }
    return std::move(checks_);
  }

 private:
  struct CopiedView {
    Id call;
    Id base;
    Id view;
  };

  [[nodiscard]] RankCheck of_boundary(Id node) const {
    const Id op = rank_[node].op;
    const Piece before = rank_.piece({trace_.inputs(trace_.ops[op]).front(), op});
    const std::vector<Piece>& outputs = rank_[node].outputs;
    if (outputs.empty() || outputs.front().sharding == nullptr) {
      if (before.sharding == nullptr) return {};
      return {.node = node, .operands = {declared_operand(before)}, .input_count = 1};
    }
    const Piece& after = outputs.front();
    if (before.sharding == nullptr || before.sharding->ranks != after.sharding->ranks) {
      return {.node = node, .operands = {declared_operand(after)}};
    }
    // In backward, torch relabels instead of splitting a value into terms.
    const bool relabels = after.sharding->has(Placement::Kind::kPartial) &&
                          rank_.context(node).phase == Phase::kBackward;
    return {.node = node,
            .operands = {declared_operand(before), declared_operand(after, relabels ? -1 : 0)},
            .input_count = 1};
  }

  RankCheck of_op(Id node) {
    const Id op = rank_[node].op;
    const Call& call = *rank_[node].call;
    std::vector<Piece> inputs;
    for (const Id value : trace_.inputs(trace_.ops[op])) inputs.push_back(rank_.piece({value, op}));
    const auto first = std::ranges::find_if(inputs, &Piece::sharding);
    if (first == inputs.end()) return {};
    RankCheck check{.node = node, .input_count = inputs.size()};
    for (const Piece& input : inputs) {
      if (input.sharding == nullptr) {
        check.operands.push_back(
            {input, replicated_on(*first->sharding, input.local->shape), -1, false});
      } else if (input.sharding->ranks == first->sharding->ranks) {
        check.operands.push_back({input, *input.sharding, -1, !private_.contains(input.storage)});
      } else {
        return {.node = node,
                .operands = {declared_operand(*first)},
                .input_count = 1,
                .obstacle = "its operands lie on several meshes"};
      }
    }
    if (has_trait(call, Trait::kReadsScalar)) {
      check.kind = RankCheck::Kind::kRead;
      check.operands.push_back({*first, replicated_on(*first->sharding, first->local->shape), 0});
      return check;
    }

    add_outputs(op, check);
    check.obstacle = obstacle_of(op);
    if (!check.obstacle.empty() || draws(call) || has_trait(call, Trait::kUninitialized)) {
      for (RankOperand& operand : check.operands) operand.source = -1;
      return check;
    }
    if (check.operands.size() == inputs.size()) return {};
    check.call = trace_.ops[op].call;
    if (call.kind == Call::Kind::kView && !has_trait(call, Trait::kMayCopy)) note_view(op);
    return check;
  }

  void add_outputs(Id op, RankCheck& check) {
    const Op& ran = trace_.ops[op];
    const Call& call = trace_.calls[ran.call];
    const std::span<const Id> inputs = trace_.inputs(ran);
    const std::span<const Id> results = trace_.outputs(ran);
    const auto add = [&](Id value, int source) {
      const Piece piece = rank_.piece({value, ran.end});
      if (piece.sharding != nullptr && rank_.holds_numbers(value)) {
        check.operands.push_back(declared_operand(piece, source));
      }
    };
    std::set<Id> written;
    for (const int position : call.writes) {
      // An operand whose shape or placements change comes back as another value.
      const Id value = inputs[position];
      const auto replaces = [&](Id result) {
        return call.kind == Call::Kind::kView ||
               trace_.values[result].storage == trace_.values[value].storage;
      };
      if (std::ranges::count(results, value) == 0 && std::ranges::any_of(results, replaces)) {
        continue;
      }
      written.insert(value);
      add(value, position);
    }
    const auto nones = rank_.recording().none_results.find(op);
    int position = -1;
    for (const Id value : results) {
      ++position;
      while (nones != rank_.recording().none_results.end() &&
             std::ranges::count(nones->second, position) > 0) {
        ++position;
      }
      if (written.contains(value)) continue;
      if (position > 0 && has_trait(call, Trait::kPrivateResults)) {
        private_.insert(trace_.values[value].storage);
      } else if (has_trait(call, position == 0 ? Trait::kIndicesFirst : Trait::kIndicesSecond)) {
        add(value, -1);
      } else {
        add(value, static_cast<int>(inputs.size()) + position);
      }
    }
  }

  [[nodiscard]] std::string obstacle_of(Id op) const {
    const Recording& recording = rank_.recording();
    const Call& call = trace_.calls[trace_.ops[op].call];
    if (draws(call) || has_trait(call, Trait::kUninitialized)) return "";
    // Handlers of loss and context parallelism compute something else than the op, on purpose.
    if (recording.handled_ops.contains(op) && !has_trait(call, Trait::kFaithfulHandler)) {
      return "torch replaces it with a computation of its own";
    }
    const auto object = recording.object_arguments.find(trace_.ops[op].call);
    if (object == recording.object_arguments.end()) return "";
    return fmt::format("it takes a Python object ({})", object->second);
  }

  void note_view(Id op) {
    const Op& ran = trace_.ops[op];
    const Id base = trace_.inputs(ran).front();
    const Id view = trace_.outputs(ran).front();
    const bool on_dtensors = trace_.type_of(base).is_dtensor() && trace_.type_of(view).is_dtensor();
    if (on_dtensors && trace_.values[view].storage != trace_.values[base].storage) {
      copied_views_[trace_.values[view].storage] = {ran.call, base, view};
    }
  }

  /// A write to a copied view does no harm if nothing looks at the viewed tensor again.
  void follow_writes(Id node) {
    const Op& ran = trace_.ops[rank_[node].op];
    const Call& call = *rank_[node].call;
    if (call.kind == Call::Kind::kView) return;
    for (const int position : call.writes) {
      const auto copied = copied_views_.find(trace_.values[trace_.inputs(ran)[position]].storage);
      if (copied == copied_views_.end()) continue;
      const Piece base = rank_.piece({copied->second.base, ran.end});
      const Piece view = rank_.piece({copied->second.view, ran.end});
      if (last_use_.at(base.storage) <= node) continue;
      checks_.push_back({.node = node,
                         .kind = RankCheck::Kind::kWriteThroughView,
                         .call = copied->second.call,
                         .operands = {declared_operand(base), declared_operand(view, 1)},
                         .input_count = 1});
    }
  }

  const Dataflow& rank_;
  const Trace& trace_;
  std::vector<RankCheck> checks_;
  // All by storage.
  std::map<Id, Id> last_use_;
  std::set<Id> private_;
  std::map<Id, CopiedView> copied_views_;
};

}  // namespace

std::vector<RankCheck> rank_checks(const Dataflow& rank) { return RankPlanner(rank).run(); }

}  // namespace shardlens::validation
