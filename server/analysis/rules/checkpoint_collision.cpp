#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/trained_parameters.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

/// What tells a saved parameter from another rank's. An empty hash tells nothing.
struct Saved {
  const Trace* trace = nullptr;
  std::vector<std::int64_t> shape;
  std::string numbers;
  std::string first_draw;
  bool is_pickled = false;

  [[nodiscard]] bool differs_from(const Saved& other) const {
    if (shape != other.shape) {
      return true;
    }
    if (!numbers.empty() && !other.numbers.empty()) {
      return numbers != other.numbers;
    }
    return !first_draw.empty() && !other.first_draw.empty() && first_draw != other.first_draw;
  }
};

/// A call's place, its folder, the key, and how often the rank had saved that before.
using Entry = std::tuple<Location, std::string, std::string, int>;

void collect_saved(const Trace& trace, std::map<Entry, std::vector<Saved>>& entries) {
  if (!trace.has_fact("saved")) return;
  std::vector<bool> is_parameter(trace.storages.size());
  for (const Role& role : trace.roles) {
    if (const Id storage = trace.values[role.value].storage; storage != kNone) {
      is_parameter[storage] = is_parameter[storage] || role.kind == Role::Kind::kParameter;
    }
  }
  std::map<Id, std::string> draws = find_first_draws(trace);
  std::map<Entry, int> repeats;
  for (const Fact& fact : trace.facts) {
    const auto value = fact.index("value", trace.values.size());
    const Id storage = value ? trace.values[*value].storage : kNone;
    if (fact.kind == "saved" && (!value || (storage != kNone && is_parameter[storage]))) {
      Entry entry{trace.location_of_frame(fact.frame), fact.text("folder"), fact.text("key"), 0};
      const int earlier = repeats[entry]++;
      std::get<int>(entry) = earlier;
      entries[entry].push_back(
          value ? Saved{&trace, trace.type_of(*value).shape, fact.text("hash"), draws[storage]}
                : Saved{.trace = &trace, .numbers = fact.text("hash"), .is_pickled = true});
    }
  }
}

void find_checkpoint_collision(const Evidence& evidence, Findings& findings) {
  std::map<Entry, std::vector<Saved>> entries;
  for (const Trace* trace : evidence.ranks()) {
    collect_saved(*trace, entries);
  }
  std::map<std::pair<Location, bool>, std::pair<Diagnostic, int>> by_call;
  for (const auto& [entry, saved] : entries) {
    const Saved& first = saved.front();
    const auto other =
        std::ranges::find_if(saved, [&](const Saved& each) { return each.differs_from(first); });
    if (other == saved.end()) {
      continue;
    }
    auto& [diagnostic, count] = by_call[{std::get<Location>(entry), first.is_pickled}];
    if (count++ == 0) {
      diagnostic = {
          .severity = first.is_pickled ? Severity::kNote : Severity::kError,
          .message = fmt::format("ranks {} and {} save different {} under the key `{}`",
                                 first.trace->rank, other->trace->rank,
                                 first.is_pickled ? "bytes" : "parameters", std::get<2>(entry)),
          .location = std::get<Location>(entry),
          .label = "the checkpoint keeps one of them, and loading gives it to every rank",
          .help = {first.is_pickled
                       ? "if each rank needs its own, put the rank into the key"
                       : "number experts and a stage's layers as the whole model does, or make the "
                         "parameter a DTensor"},
          .ranks = {first.trace->rank, other->trace->rank}};
    }
  }
  for (auto& [location, found] : by_call) {
    if (found.second > 1) {
      found.first.notes.push_back("the same holds for " + count_of(found.second - 1, "more key"));
    }
    findings.push_back(std::move(found.first));
  }
}

}  // namespace

const Rule kCheckpointCollision{
    .name = "checkpoint-collision",
    .severity = Severity::kError,
    .summary = "ranks save different parameters under one key",
    .explanation = R"(`torch.distributed.checkpoint` takes plain tensors with the same key for
replicas, and writes only one. If each rank numbers its own experts or its pipeline stage's layers
from 0, or holds a hand-made shard, the others are lost. Saving and loading both succeed.

Small parameters are compared by their numbers, and large ones by their shapes and the random
numbers that initialized them. Buffers are left out, since running statistics differ by design.
Bytes that differ, such as a data loader's pickled state, are a note.)",
    .bad = R"py(
import torch.distributed.checkpoint as dcp

expert = [nn.Linear(8, 8), nn.Linear(8, 8)][dist.get_rank()]
y = expert(torch.ones(4, 8))
dcp.save({"expert": expert.state_dict()}, checkpoint_id="run")
)py",
    .good = R"py(
import torch.distributed.checkpoint as dcp

expert = [nn.Linear(8, 8), nn.Linear(8, 8)][dist.get_rank()]
y = expert(torch.ones(4, 8))
dcp.save({f"expert{dist.get_rank()}": expert.state_dict()}, checkpoint_id="run")
)py",
    .is_silent_fault = true,
    .check = find_checkpoint_collision,
};

}  // namespace shardlens::rules
