#include "server/analysis/validation/data_entries.h"

#include <algorithm>
#include <optional>

#include "server/analysis/validation/operators.h"
#include "server/analysis/validation/parameters.h"

namespace shardlens::validation {
namespace {

/// Of `Trait::kSelectsSamples`. An index has no `dim`, but None for the dimensions that it keeps.
bool is_along_first_dimension(const Call& call, std::size_t dimensions) {
  for (const Argument& argument : call.arguments) {
    if (argument.name == "indices") {
      return argument.items.empty() || argument.items.front().kind != Argument::Kind::kNull;
    }
    if (argument.name == "dim") {
      return argument.integer == 0 || std::cmp_equal(-argument.integer, dimensions);
    }
  }
  return true;
}

class EntrySearch {
 public:
  EntrySearch(const Dataflow& rank, const std::set<std::string_view>* expressions)
      : rank_(rank),
        trace_(rank.trace()),
        expressions_(expressions),
        derived_(depends_on_parameters(rank)),
        initialization_(initialization_of(rank)),
        seen_(rank.size()),
        loaded_(rank.size()) {
    for (Id node = 0; node < rank.size(); ++node) loaded_[node] = holds_data(node);
  }

  std::vector<DataEntry> find() {
    std::vector<Id> results;
    for (const Piece& piece : pieces_of_parameters(rank_)) {
      std::ranges::copy(piece.origins, std::back_inserter(results));
    }
    const std::vector<Piece> losses = losses_of(rank_);
    for (const Id user : rank_.ancestors(results)) {
      if (!derived_[user] || initialization_.contains(user)) continue;
      const auto begun = std::ranges::count_if(
          losses, [&](const Piece& loss) { return loss.probe.before <= rank_[user].op; });
      const bool in_backward = rank_.context(user).phase == Phase::kBackward;
      follow(rank_[user].parents, static_cast<int>(begun) - (in_backward ? 1 : 0));
    }
    std::ranges::sort(entries_, {}, &DataEntry::node);
    return std::move(entries_);
  }

 private:
  /// Positions that are looked up in a computed table are no data, wherever the indices come from.
  [[nodiscard]] bool holds_data(Id id) const {
    const Node& node = rank_[id];
    std::vector<Id> sources = node.parents;
    if (node.call != nullptr && has_trait(*node.call, Trait::kLooksUp)) {
      sources = rank_.piece({trace_.inputs(trace_.ops[node.op]).front(), node.op}).origins;
    }
    return !node.digest.empty() ||
           std::ranges::any_of(sources, [this](Id from) -> bool { return loaded_[from]; });
  }

  void follow(std::vector<Id> pending, int micro_batch) {
    while (!pending.empty()) {
      const Id node = pending.back();
      pending.pop_back();
      if (derived_[node] || seen_[node] || initialization_.contains(node) ||
          takes_anothers(rank_[node]))
        continue;
      seen_[node] = true;
      std::optional<DataEntry> entry = entry_at(node);
      if (entry && (expressions_ == nullptr || expressions_->contains(entry->expression))) {
        entry->micro_batch = micro_batch;
        entries_.push_back(std::move(*entry));
      } else {
        std::ranges::copy(rank_[node].parents, std::back_inserter(pending));
      }
    }
  }

  /// What the rank itself had put in the tensor then does not count.
  [[nodiscard]] bool takes_anothers(const Node& node) const {
    for (Id op = node.op; node.call != nullptr && op < trace_.ops[node.op].end; ++op) {
      const std::optional<Collective>& collective = trace_.calls[trace_.ops[op].call].collective;
      using enum CollectiveKind;
      if (collective && collective->peer != rank_.rank() &&
          (collective->kind == kBroadcast || collective->kind == kScatter)) {
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] std::optional<DataEntry> entry_at(Id id) const {
    const Node& node = rank_[id];
    if (node.is_distributed() || node.outputs.size() != 1 || !loaded_[id]) return std::nullopt;
    const Id maker = node.call != nullptr ? id : node.parents.front();
    if (rank_[maker].call == nullptr) return std::nullopt;
    DataEntry entry{.node = id,
                    .op = rank_[maker].op,
                    .output = node.choice,
                    .piece = node.outputs.front(),
                    .place = rank_.place(maker),
                    .expression = rank_.frame_key(rank_.context(maker).frame)};
    const bool splits = maker == id && has_trait(*node.call, Trait::kListOfViews);
    if (entry.place.module == kNone && !splits && selects(rank_[maker], entry.piece) &&
        !is_written_through(rank_[maker], entry.piece)) {
      return entry;
    }
    if (node.digest.empty() || splits) return std::nullopt;
    entry.kind = node.is_random() ? DataEntry::Kind::kDraw : DataEntry::Kind::kConstant;
    return entry;
  }

  [[nodiscard]] bool selects(const Node& node, const Piece& result) const {
    const std::span<const Id> inputs = trace_.inputs(trace_.ops[node.op]);
    if (inputs.empty()) return false;
    const std::size_t dimensions = trace_.type_of(inputs.front()).shape.size();
    // A run of tokens is cut into samples.
    if (has_trait(*node.call, Trait::kReshapes)) {
      return dimensions == 1 && result.local->shape.size() > 1 && result.local->shape.back() > 1;
    }
    return (has_trait(*node.call, Trait::kSelectsSamples) &&
            is_along_first_dimension(*node.call, dimensions)) ||
           (expressions_ != nullptr && spell_operation(node.name) == "alias");
  }

  /// Another tensor in the place of such a view would not pass the writes on.
  [[nodiscard]] bool is_written_through(const Node& node, const Piece& view) const {
    const auto writes_later = [&](Id other) {
      return rank_[other].op > node.op && rank_[other].call != nullptr &&
             !rank_[other].call->writes.empty();
    };
    const Piece at_end = rank_.piece({view.probe.value, rank_.recording().ops.end});
    return node.call->kind == Call::Kind::kView &&
           std::ranges::any_of(at_end.origins, writes_later);
  }

  const Dataflow& rank_;
  const Trace& trace_;
  const std::set<std::string_view>* expressions_;
  std::vector<bool> derived_;
  std::set<Id> initialization_;
  std::vector<bool> seen_;
  std::vector<bool> loaded_;
  std::vector<DataEntry> entries_;
};

}  // namespace

std::vector<DataEntry> data_entries_of(const Dataflow& rank) {
  return EntrySearch(rank, nullptr).find();
}

std::vector<DataEntry> data_entries_at(const Dataflow& rank,
                                       const std::set<std::string_view>& expressions) {
  return EntrySearch(rank, &expressions).find();
}

std::vector<bool> depends_on_parameters(const Dataflow& rank) {
  const Trace& trace = rank.trace();
  std::set<Id> storages;
  for (const Parameter* parameter : parameters_of(rank)) {
    storages.insert(rank.piece(parameter->initial).storage);
  }
  const auto is_parameter = [&](Id value) {
    return storages.contains(trace.values[value].storage);
  };
  // ZeRO-3 computes with copies that lead back to no tensor which a module or an optimizer holds.
  std::vector<bool> is_differentiated(trace.ops.size());
  for (const Op& op : trace.ops) {
    if (op.origin != kNone && trace.contexts[trace.ops[op.origin].context].module != kNone) {
      is_differentiated[op.origin] = true;
    }
  }
  std::vector<bool> derived(rank.size());
  for (Id id = 0; id < rank.size(); ++id) {
    const Node& node = rank[id];
    derived[id] =
        std::ranges::any_of(node.parents, [&](Id from) -> bool { return derived[from]; }) ||
        (node.call != nullptr &&
         (is_differentiated[node.op] ||
          std::ranges::any_of(trace.inputs(trace.ops[node.op]), is_parameter) ||
          std::ranges::any_of(trace.outputs(trace.ops[node.op]), is_parameter)));
  }
  return derived;
}

std::vector<Piece> losses_of(const Dataflow& rank) {
  std::vector<Piece> losses;
  for (const Role& role : rank.trace().roles) {
    if (role.kind != Role::Kind::kLoss || role.before > rank.recording().ops.end ||
        !rank.holds_numbers(role.value)) {
      continue;
    }
    Piece loss = rank.piece({role.value, role.before});
    if (loss.local->elements() == 1 && !loss.origins.empty() &&
        rank.context(loss.origins.back()).phase != Phase::kSetup)
      losses.push_back(std::move(loss));
  }
  return losses;
}

}  // namespace shardlens::validation
