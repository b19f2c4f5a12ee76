#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/trained_parameters.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

/// A tie of which a rank trains one end only, as a stage of a pipeline does.
struct HalfTie {
  const Trace* trace = nullptr;
  const Fact* fact = nullptr;
  std::string side;
  Id value = kNone;

  [[nodiscard]] Location location() const { return trace->location_of_frame(fact->frame); }
  [[nodiscard]] std::string name() const { return fact->text(side + "_name"); }
};

/// FSDP1 lays all parameters into one storage.
std::pair<Id, std::int64_t> place_of(const Trace& trace, Id value) {
  const Value& found = trace.values[value];
  return {found.storage, trace.values[found.local == kNone ? value : found.local].offset};
}

Diagnostic of_parted(const Trace& trace, const Fact& tie) {
  const Location tied = trace.location_of_frame(tie.frame);
  const Location parted =
      trace.location_of_frame(tie.index("parted", trace.frames.size()).value_or(kNone));
  Diagnostic diagnostic{
      .severity = Severity::kError,
      .message = fmt::format("`{}` was tied to `{}`, but they are trained as two parameters",
                             tie.text("second_name"), tie.text("first_name")),
      .location = parted.file.empty() ? tied : parted,
      .label = parted.file.empty() ? "tied here" : "this gives each a tensor of its own",
      .help = {"tie them again after `to_empty`, `parallelize_module` or "
               "`load_state_dict(assign=True)`, and before `fully_shard`"},
      .ranks = {trace.rank}};
  relate(diagnostic, tied, "tied here");
  return diagnostic;
}

/// Whether as much as the parameter goes between the rank and `other` in some other way than the
/// pipeline's own messages do.
bool may_be_synchronized(const Trace& trace, Id parameter, int other) {
  const Id local = trace.values[parameter].local;
  const TensorType& tied = trace.type_of(local == kNone ? parameter : local);
  return std::ranges::any_of(trace.ops, [&](const Op& op) {
    const auto& collective = trace.calls[op.call].collective;
    const Phase phase = trace.contexts[op.context].phase;
    if (!collective || collective->group == kNone || phase == Phase::kSetup ||
        std::ranges::count(trace.groups[collective->group].ranks, other) == 0) {
      return false;
    }
    const bool is_message =
        collective->kind == CollectiveKind::kSend || collective->kind == CollectiveKind::kRecv;
    return std::ranges::any_of(trace.inputs(op), [&](Id input) {
      const TensorType& sent = trace.type_of(input);
      if (!is_message) return sent.elements() >= tied.elements();
      return sent.elements() == tied.elements() && sent.shape.size() <= tied.shape.size();
    });
  });
}

Diagnostic of_halves(const HalfTie& first, const HalfTie& second) {
  return {.severity = Severity::kError,
          .message = fmt::format("`{}` is tied to `{}`, but they lie on different ranks, and "
                                 "nothing sums their gradients",
                                 second.name(), first.name()),
          .location = first.location(),
          .label = fmt::format("rank {} trains the one, and rank {} the other", first.trace->rank,
                               second.trace->rank),
          .notes = {"the two copies start the same, and will drift apart"},
          .help = {"all-reduce the gradient between these ranks before the optimizer's step"},
          .ranks = {first.trace->rank, second.trace->rank}};
}

/// The collective by which set-up gives a parameter the numbers of another rank's.
const Op* sharing_of(const Trace& trace, Id parameter, int other) {
  const auto shares = [&](const Op& op) {
    const auto& collective = trace.calls[op.call].collective;
    return collective && collective->group != kNone && op.parent == kNone && op.input_count == 1 &&
           (collective->kind == CollectiveKind::kBroadcast ||
            collective->kind == CollectiveKind::kAllReduce) &&
           trace.values[trace.inputs(op)[0]].storage == trace.values[parameter].storage &&
           trace.type_of(trace.inputs(op)[0]).shape == trace.type_of(parameter).shape &&
           std::ranges::count(trace.groups[collective->group].ranks, other) > 0;
  };
  const auto found = std::ranges::find_if(trace.ops, shares);
  return found == trace.ops.end() ? nullptr : &*found;
}

/// Two stages that are given one parameter by a collective, with no assignment that ties it.
void find_shared_by_stages(const Trace& trace, const Trace& other, Findings& findings) {
  const std::map<std::string, Id> ours = trained_parameters(trace);
  const std::map<std::string, Id> theirs = trained_parameters(other);
  const auto has_too = [&](const auto& each) {
    const auto found = theirs.find(each.first);
    return found != theirs.end() &&
           other.type_of(found->second).shape == trace.type_of(each.second).shape;
  };
  if (trace.ending != Trace::Ending::kFinished ||
      (ours.size() == theirs.size() && std::ranges::all_of(ours, has_too)))
    return;
  std::set<Location> shared_there;
  for (const auto& [name, value] : theirs) {
    if (const Op* op = sharing_of(other, value, trace.rank)) {
      shared_there.insert(other.location_of(*op));
    }
  }
  if (shared_there.empty()) return;
  for (const auto& [name, value] : ours) {
    const Op* op = sharing_of(trace, value, other.rank);
    if (op == nullptr || !shared_there.contains(trace.location_of(*op)) ||
        may_be_synchronized(trace, value, other.rank)) {
      continue;
    }
    findings.push_back(
        {.severity = Severity::kError,
         .message = fmt::format("ranks {} and {} both train `{}`, and nothing sums their gradients",
                                trace.rank, other.rank, name),
         .location = trace.location_of(*op),
         .label = "the two copies start the same here, and will drift apart",
         .help = {"all-reduce the gradient between these ranks before the optimizer's step"},
         .ranks = {trace.rank, other.rank}});
  }
}

void find_broken_tie(const Evidence& evidence, Findings& findings) {
  std::vector<HalfTie> halves;
  for (const Trace* trace : evidence.ranks()) {
    for (const Fact& fact : trace->facts) {
      const std::optional<Id> first = fact.index("first", trace->values.size());
      const std::optional<Id> second = fact.index("second", trace->values.size());
      if (fact.kind != "tie" || (!first && !second)) {
        continue;
      }
      if (!first || !second) {
        halves.push_back({trace, &fact, first ? "first" : "second", first ? *first : *second});
      } else if (place_of(*trace, *first) != place_of(*trace, *second)) {
        findings.push_back(of_parted(*trace, fact));
      }
    }
  }
  for (const HalfTie& first : halves) {
    const auto is_other_end = [&](const HalfTie& other) {
      return other.side == "second" && other.location() == first.location();
    };
    const auto is_apart = [&](const HalfTie& other) {
      return !is_other_end(other) ||
             (other.trace != first.trace &&
              !may_be_synchronized(*first.trace, first.value, other.trace->rank));
    };
    const auto second = std::ranges::find_if(halves, is_other_end);
    if (first.side == "first" && first.trace->ending == Trace::Ending::kFinished &&
        second != halves.end() && std::ranges::all_of(halves, is_apart)) {
      findings.push_back(of_halves(first, *second));
    }
  }
  if (findings.empty() && evidence.ranks().size() > 1) {
    find_shared_by_stages(*evidence.ranks().front(), *evidence.ranks().back(), findings);
  }
}

}  // namespace

const Rule kBrokenTie{
    .name = "broken-tie",
    .severity = Severity::kError,
    .summary = "two tied parameters are trained apart",
    .explanation = R"(`head.weight = embed.weight` makes two modules share one tensor. Whatever
puts new tensors into a model undoes that in silence: `to_empty`, `parallelize_module`,
`load_state_dict(assign=True)`. The two then start equal, and each follows its own gradient.

In a pipeline the two ends lie on different ranks, and the script must sum their gradients itself.
That includes a parameter that a broadcast gives to the first and the last stage.

To untie them on purpose, assign a new parameter to only one, once the model has its memory.)",
    .bad = R"py(
with torch.device("meta"):
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False))
model[1].weight = model[0].weight
model.to_empty(device="cpu")
for parameter in model.parameters():
    nn.init.ones_(parameter)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.arange(4)).sum().backward()
optimizer.step()
)py",
    .good = R"py(
with torch.device("meta"):
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False))
model.to_empty(device="cpu")
model[1].weight = model[0].weight
for parameter in model.parameters():
    nn.init.ones_(parameter)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.arange(4)).sum().backward()
optimizer.step()
)py",
    .is_silent_fault = true,
    .check = find_broken_tie,
};

}  // namespace shardlens::rules
