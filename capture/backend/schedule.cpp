#include "backend/schedule.h"

#include <algorithm>
#include <deque>
#include <map>

#include <ATen/core/dispatch/Dispatcher.h>

namespace shardlens::backend {
namespace {

class Lockstep {
 public:
  explicit Lockstep(std::vector<Interpreter>& ranks) : ranks_(ranks) {
    for (Interpreter& rank : ranks) waiting_.push_back(rank.advance());
  }

  void run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
        if (waiting_[rank] != nullptr && try_collective(*waiting_[rank])) moved = true;
      }
    }
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      TORCH_CHECK(waiting_[rank] == nullptr, "rank ", rank, " waits for ever in ",
                  waiting_[rank]->kind, " among the ranks ",
                  c10::IntArrayRef(waiting_[rank]->ranks));
    }
  }

 private:
  bool try_collective(const Collective& collective) {
    if (collective.kind == "send" || collective.kind == "recv") return try_message(collective);
    const bool all_came = std::ranges::all_of(collective.ranks, [&](std::int64_t rank) {
      return waiting_.at(rank) != nullptr && *waiting_[rank] == collective;
    });
    if (!all_came) return false;
    std::vector<Party> parties;
    for (const std::int64_t rank : collective.ranks) parties.push_back(ranks_[rank].party());
    carry_out(collective, parties);
    parties.clear();
    for (const std::int64_t rank : collective.ranks) go_on(rank);
    return true;
  }

  bool try_message(const Collective& message) {
    const std::int64_t from = message.ranks.at(0);
    const std::int64_t to = message.ranks.at(1);
    std::deque<Party>& sent = under_way_[{from, to, message.tag}];
    if (message.kind == "send") {
      sent.push_back(ranks_.at(from).party());
      go_on(from);
      return true;
    }
    if (sent.empty()) return false;
    carry_out(message, {sent.front(), ranks_.at(to).party()});
    sent.pop_front();
    go_on(to);
    return true;
  }

  void go_on(std::int64_t rank) {
    ranks_[rank].resume();
    waiting_[rank] = ranks_[rank].advance();
  }

  std::vector<Interpreter>& ranks_;
  std::vector<const Collective*> waiting_;
  std::map<std::vector<std::int64_t>, std::deque<Party>> under_way_;
};

}  // namespace

void run_in_lockstep(std::vector<Interpreter>& ranks) { Lockstep(ranks).run(); }

void run_with_process_groups(Interpreter& rank) {
  const c10::OperatorHandle communicate =
      c10::Dispatcher::singleton().findSchemaOrThrow("shardlens_host::communicate", "");
  for (; const Collective* collective = rank.advance(); rank.resume()) {
    const Party party = rank.party();
    std::vector<c10::IValue> stack = {collective->kind, collective->ranks, collective->reduce,
                                      collective->root, collective->tag,   party.sends,
                                      party.receives};
    communicate.callBoxed(stack);
  }
}

}  // namespace shardlens::backend
