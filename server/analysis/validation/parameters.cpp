#include "server/analysis/validation/parameters.h"

#include <algorithm>

#include <fmt/format.h>

namespace shardlens::validation {

bool is_updated(const Dataflow& rank, const Parameter& parameter) {
  if (parameter.kind != Parameter::Kind::kTrainable) return !parameter.updates.empty();
  const Piece result = rank.piece(parameter.updates.front().result);
  const auto is_earlier = [&](Id node) { return rank[node].op < parameter.initial.before; };
  const auto leaves_it = [&](Id node) {
    return std::ranges::count(rank[node].outputs, result.storage, &Piece::storage) == 0;
  };
  const auto stop = [&](Id node) { return is_earlier(node) || leaves_it(node); };
  return std::ranges::any_of(rank.ancestors(result.origins, stop), [&](Id node) {
    const Call* call = rank[node].call;
    const Context& context = rank.context(node);
    return call != nullptr && call->kind != Call::Kind::kView && context.agent.empty() &&
           context.module == kNone && context.phase != Phase::kSetup &&
           !rank[node].is(CollectiveKind::kRecv) && call->kind != Call::Kind::kBoundary;
  });
}

std::vector<const Parameter*> parameters_of(const Dataflow& rank) {
  std::vector<const Parameter*> found;
  for (const Parameter& parameter : rank.recording().parameters) {
    // ZeRO-3 leaves empty tensors in the modules.
    const bool is_placeholder = parameter.kind != Parameter::Kind::kHeld &&
                                rank.trace().type_of(parameter.initial.value).elements() == 0;
    if (!is_placeholder && (!parameter.name.empty() || is_updated(rank, parameter))) {
      found.push_back(&parameter);
    }
  }
  return found;
}

std::vector<Piece> pieces_of_parameters(const Dataflow& rank) {
  std::vector<Piece> pieces;
  for (const Parameter* parameter : parameters_of(rank)) {
    pieces.push_back(rank.piece(parameter->initial));
    for (const Update& update : parameter->updates) {
      pieces.push_back(rank.piece(update.result));
      if (update.gradient) pieces.push_back(rank.piece(*update.gradient));
      if (update.unclipped) pieces.push_back(rank.piece(*update.unclipped));
    }
  }
  return pieces;
}

std::set<Id> initialization_of(const Dataflow& rank) {
  std::vector<Id> origins;
  for (const Parameter* parameter : parameters_of(rank)) {
    std::ranges::copy(rank.piece(parameter->initial).origins, std::back_inserter(origins));
  }
  return rank.ancestors(origins);
}

bool is_drawn_or_loaded(const Dataflow& rank, const Piece& piece) {
  const auto is_filled = [&rank](Id node) {
    return rank[node].call != nullptr && rank[node].call->kind == Call::Kind::kFactory;
  };
  return piece.origins.empty() ||
         std::ranges::any_of(rank.ancestors(piece.origins, is_filled), [&rank](Id node) {
           return !rank[node].digest.empty() ||
                  (rank[node].call != nullptr && rank[node].call->kind == Call::Kind::kRandom);
         });
}

std::string spell_parameter(const Dataflow& rank, const Parameter& parameter) {
  if (!parameter.name.empty()) return fmt::format("`{}`", parameter.name);
  return "a parameter " + spell_shape(rank.trace().type_of(parameter.initial.value).shape);
}

}  // namespace shardlens::validation
