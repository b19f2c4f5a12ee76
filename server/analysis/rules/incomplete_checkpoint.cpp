#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/trained_parameters.h"

namespace shardlens::rules {
namespace {

/// What one call of `torch.save` holds.
class SavedFile {
 public:
  SavedFile(const Trace& trace, const Fact& fact) : trace_(trace) {
    for (const Fact& each : trace.facts) {
      const auto value = each.index("value", trace.values.size());
      if (each.kind == "saved_alone" && value && each.text("call") == fact.text("call")) {
        values_.emplace(trace.values[*value].storage, *value);
        keys_.emplace(*value, each.text("key"));
      }
    }
  }

  /// What it lacks, as a clause.
  [[nodiscard]] std::optional<std::string> gap(const std::vector<const Trace*>& ranks) const {
    std::set<Id> own;
    for (const Role& role : trace_.roles) {
      const Id storage = trace_.values[role.value].storage;
      own.insert(storage);
      const auto saved = values_.find(storage);
      if (role.kind == Role::Kind::kParameter && saved != values_.end() && is_cut(saved->second)) {
        return fmt::format("only its own shard of `{}`", keys_.at(saved->second));
      }
    }
    // Any other tensor may have come from another rank.
    const auto is_own = [&](const auto& saved) { return own.contains(saved.first); };
    if (!std::ranges::all_of(values_, is_own)) return std::nullopt;
    const std::map<std::string, Id> ours = trained_parameters(trace_);
    const auto is_saved = [&](const auto& each) {
      return values_.contains(trace_.values[each.second].storage);
    };
    if (ours.empty() || !std::ranges::all_of(ours, is_saved)) return std::nullopt;
    std::map<Id, std::string> our_draws = find_first_draws(trace_);
    for (const Trace* other : ranks) {
      if (other == &trace_) continue;
      if (const auto name = first_unlike(ours, our_draws, *other)) {
        return fmt::format("nothing of the `{}` that rank {} trains", *name, other->rank);
      }
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] bool is_cut(Id value) const {
    const TensorType& type = trace_.type_of(value);
    return type.is_dtensor() &&
           trace_.type_of(trace_.values[value].local).elements() < type.elements();
  }

  [[nodiscard]] std::optional<std::string> first_unlike(const std::map<std::string, Id>& ours,
                                                        std::map<Id, std::string>& our_draws,
                                                        const Trace& other) const {
    std::map<Id, std::string> their_draws = find_first_draws(other);
    for (const auto& [name, value] : trained_parameters(other)) {
      const auto alike = ours.find(name);
      if (alike == ours.end()) return name;
      const std::string& our_draw = our_draws[trace_.values[alike->second].storage];
      const std::string& their_draw = their_draws[other.values[value].storage];
      if (!our_draw.empty() && !their_draw.empty() && our_draw != their_draw) return name;
    }
    return std::nullopt;
  }

  const Trace& trace_;
  std::map<Id, Id> values_;  ///< By storage.
  std::map<Id, std::string> keys_;
};

void find_incomplete_checkpoint(const Evidence& evidence, Findings& findings) {
  std::vector<const Trace*> saving;
  for (const Trace* trace : evidence.ranks()) {
    if (trace->ending != Trace::Ending::kFinished) return;
    const auto saves = [](const Fact& fact) { return fact.kind.starts_with("saved"); };
    if (std::ranges::any_of(trace->facts, saves)) saving.push_back(trace);
  }
  if (saving.size() != 1 || evidence.ranks().size() < 2 || !evidence.all_ranks_ended()) return;
  const Trace& trace = *saving.front();
  std::set<std::string> calls;
  for (const Fact& fact : trace.facts) {
    if (fact.kind != "saved_alone" || !calls.insert(fact.text("call")).second) continue;
    if (const auto gap = SavedFile(trace, fact).gap(evidence.ranks())) {
      findings.push_back(
          {.severity = Severity::kWarning,
           .message =
               fmt::format("only rank {} saves the model, and it holds {}", trace.rank, *gap),
           .location = trace.location_of_frame(fact.frame),
           .label = "the rest of the model is in no file",
           .help = {"save on all ranks with `torch.distributed.checkpoint`, or gather the whole "
                    "state first"},
           .ranks = {trace.rank}});
      return;
    }
  }
}

}  // namespace

const Rule kIncompleteCheckpoint{
    .name = "incomplete-checkpoint",
    .severity = Severity::kWarning,
    .summary = "one rank saves the model, and holds only a part of it",
    .explanation = R"(`if rank == 0: torch.save(model.state_dict(), ...)` is right for DDP. Under
FSDP2 or tensor parallelism that state holds rank 0's shards, and with experts or a pipeline its own
layers. The file is written without an error, and the loss shows when the job is over.

It is reported when no other rank calls `torch.save`, and the file has a sharded DTensor, or lacks
a parameter that another rank trains.)",
    .bad = R"py(
from torch.distributed.fsdp import fully_shard

model = fully_shard(nn.Linear(8, 8), mesh=mesh)
model(torch.ones(4, 8) * dist.get_rank()).sum().backward()
state = model.state_dict()
if dist.get_rank() == 0:
    torch.save(state, "model.pt")
)py",
    .good = R"py(
from torch.distributed.fsdp import fully_shard

model = fully_shard(nn.Linear(8, 8), mesh=mesh)
model(torch.ones(4, 8) * dist.get_rank()).sum().backward()
state = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(state, "model.pt")
)py",
    .is_silent_fault = true,
    .check = find_incomplete_checkpoint,
};

}  // namespace shardlens::rules
