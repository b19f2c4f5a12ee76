#include "server/analysis/validation/pipeline_comparison.h"

#include <algorithm>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/data_entries.h"
#include "server/analysis/validation/operators.h"

namespace shardlens::validation {
namespace {

/// An input or an output of a call of a stage, with the gradients that it got.
struct Port {
  const Dataflow* rank = nullptr;
  const ModuleCall* call = nullptr;
  Piece piece;
  std::vector<Piece> gradients;
};

std::vector<Port> ports_of(const Ranks& ranks, const std::vector<ModuleOnRanks>& modules,
                           bool inputs) {
  std::vector<Port> ports;
  for (const ModuleOnRanks& copies : modules) {
    for (const auto& [number, position] : copies) {
      const Dataflow& rank = ranks.at(number);
      for (const ModuleCall& call : rank.recording().modules.at(position).calls) {
        const auto& gradients = inputs ? call.input_gradients : call.tangents;
        for (int index = 0; const Moment moment : inputs ? call.inputs : call.outputs) {
          Port& port = ports.emplace_back(Port{&rank, &call, rank.piece(moment)});
          if (const auto found = gradients.find(index++); found != gradients.end()) {
            for (const Moment gradient : found->second)
              port.gradients.push_back(rank.piece(gradient));
          }
        }
      }
    }
  }
  return ports;
}

}  // namespace

Judgement join_stages(const Ranks& ranks, const std::vector<ModuleOnRanks>& modules,
                      const Values& values) {
  Judgement judgement{ReferenceKind::kModule, "the pipeline's joined stages"};
  Backend& backend = values.backend();
  const std::vector<Port> outputs = ports_of(ranks, modules, false);
  const auto leave = [&judgement](const Port& port, const char* reason) {
    judgement.gaps.push_back({"the pipeline as a whole",
                              fmt::format("{}; name the unsharded model with `reference`", reason),
                              port.rank->place_of_context(port.call->context)});
    return judgement;
  };

  std::vector<std::vector<bool>> derived;
  for (const Dataflow& rank : ranks) derived.push_back(depends_on_parameters(rank));
  std::map<const Port*, std::vector<Numbers>> returned;
  for (const Port& input : ports_of(ranks, modules, true)) {
    const auto is_own = [&](Id node) -> bool { return derived[input.rank->rank()][node]; };
    const int sender = sender_of(*input.rank, input.piece.origins, is_own);
    if (sender < 0 || !is_floating(*input.piece.local)) continue;
    const Port* source = nullptr;
    for (const Port& output : outputs) {
      if (output.rank->rank() == sender && output.piece.local->shape == input.piece.local->shape &&
          (source == nullptr || returned.contains(source)) &&
          backend.distinct({values[output.piece], values[input.piece]}).size() == 1) {
        source = &output;
      }
    }
    if (source == nullptr) return leave(input, "what this stage gets is no other stage's output");
    std::vector<Numbers>& gradients = returned[source];
    for (const Piece& gradient : input.gradients) gradients.push_back(values[gradient]);
    ++judgement.values;
  }
  if (returned.empty()) return leave(outputs.at(0), "no stage gets another's output");

  for (const auto& [output, expected] : returned) {
    if (expected.empty() && output->gradients.empty()) continue;
    if (expected.empty() || output->gradients.empty()) {
      return leave(*output, "this stage does not get the gradient of its output from the next");
    }
    std::vector<Numbers> found;
    for (const Piece& gradient : output->gradients) found.push_back(values[gradient]);
    const Comparison comparison =
        backend.compare(total_of(found), total_of(expected), values.precision(), {});
    if (!comparison.differs()) {
      ++judgement.gradients;
      continue;
    }
    const Dataflow& rank = *output->rank;
    if (!losses_of(rank).empty()) return leave(*output, "this stage also has a loss of its own");
    const std::vector<Id>& origins = output->gradients.front().origins;
    judgement.divergence = {
        "unsharded",
        origins.empty() ? rank.place_of_context(output->call->context) : rank.place(origins.back()),
        rank.rank(),
        comparison,
        "",
        {{"reference", spell(ReferenceKind::kModule)},
         {"subject", std::string("the gradient that comes back to this stage")},
         {"cause", std::string("stages")}}};
    break;
  }
  return judgement;
}

}  // namespace shardlens::validation
