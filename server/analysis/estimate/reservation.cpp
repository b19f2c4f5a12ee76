#include "server/analysis/estimate/reservation.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "server/analysis/estimate/allocator.h"

namespace shardlens::estimate {
namespace {

constexpr int kRepetitions = 2;
constexpr std::int64_t kContextBytes = std::int64_t{768} << 20;
constexpr std::int64_t kCommunicatorBytes = std::int64_t{384} << 20;
constexpr std::int64_t kHopperBlasWorkspace = 32 << 20;
constexpr std::int64_t kOlderBlasWorkspace = (8 << 20) + (128 << 10);
constexpr double kLargestWorkspace = 1e15;

/// Tells the allocator what the trace's storages do.
class AllocationReplay {
 public:
  AllocationReplay(const Work& work, const Timeline& timeline, const Hardware& hardware,
                   std::int64_t capacity)
      : work_(work),
        step_(work.step),
        trace_(work.step.trace),
        timeline_(timeline),
        blas_workspace_(hardware.device.capability >= 90 ? kHopperBlasWorkspace
                                                         : kOlderBlasWorkspace),
        allocator_(AllocatorOptions::parse(step_.allocator_options), capacity),
        blocks_(trace_.storages.size()) {
    read_facts();
    play(0, step_.first);
    const Position start = position_;
    for (; pass_ <= kRepetitions; ++pass_) {
      position_ = start;
      retries_ = false;
      play(step_.first, step_.end);
      end_step();
    }
    play(step_.end, static_cast<Id>(trace_.ops.size()));
  }

  [[nodiscard]] Reservation result() const {
    return {.reserved = allocator_.peak_reserved(),
            .fits = failing_op_ == kNone,
            .failing_op = failing_op_,
            .retries = retries_};
  }

 private:
  using Address = CachingAllocator::Address;
  struct Held {
    Address address = 0;
    int pass = 0;
  };
  /// In the tables of the trace, and in the timeline.
  struct Position {
    std::size_t storage = 0, change = 0, span = 0;
  };

  void read_facts() {
    for (const Fact& fact : trace_.facts) {
      if (fact.kind == "gradients_freed" && fact.before < step_.end) {
        gradients_freed_.insert(std::max(fact.before, step_.first));
      } else if (fact.kind == "training_ended" && fact.before == step_.end && !changes_in_loop_) {
        changes_in_loop_ = fact.index("resizes", trace_.storage_changes.size() + 1);
      } else if (fact.kind == "record_stream") {
        const auto storage = fact.index("storage", trace_.storages.size());
        const auto stream = fact.index("stream", std::numeric_limits<int>::max());
        if (storage && stream) claims_.emplace(*storage, *stream);
      }
    }
  }

  void play(Id first, Id end) {
    const auto& changes = trace_.storage_changes;
    for (op_ = first; op_ < end && failing_op_ == kNone; ++op_) {
      const bool in_step = op_ >= step_.first && op_ < step_.end;
      if (in_step) follow_timeline();
      if (in_step && gradients_freed_.contains(op_)) free_earlier_gradients();
      for (; position_.change < changes.size() && changes[position_.change].before <= op_;
           ++position_.change) {
        const StorageChange& change = changes[position_.change];
        while (std::cmp_less_equal(position_.storage, change.storage)) create_next();
        resize(change.storage, change.bytes);
      }
      while (position_.storage < trace_.storages.size() &&
             trace_.storages[position_.storage].before <= op_) {
        create_next();
      }
      if (in_step) use_workspaces(work_.kernel_of(op_));
    }
  }

  /// After its last op, the step frees its temporaries; and then the script may free everything.
  void end_step() {
    const auto& changes = trace_.storage_changes;
    for (std::size_t index = position_.change;
         index < changes.size() && changes[index].before <= step_.end; ++index) {
      const Id storage = changes[index].storage;
      const Id created = trace_.storages[storage].before;
      const bool is_temporary = created >= step_.first && created < step_.end &&
                                step_.context_of(created).phase == Phase::kOptimizer &&
                                !step_.holds_optimizer_state[storage];
      const bool is_in_step =
          changes_in_loop_ ? std::cmp_less(index, *changes_in_loop_) : is_temporary;
      if (is_in_step && changes[index].bytes == 0) resize(storage, 0);
    }
    free_claimed(std::numeric_limits<double>::infinity());
    drained_.clear();
  }

  void create_next() {
    const auto storage = static_cast<Id>(position_.storage++);
    if (!blocks_[storage] || !step_.holds_optimizer_state[storage]) {
      resize(storage, trace_.storages[storage].bytes);
    }
  }

  /// What the previous step left in a variable is freed only once the new tensor exists.
  void resize(Id storage, std::int64_t bytes) {
    if (!step_.is_on_gpu(storage)) return;
    const std::optional<Address> address = bytes > 0 ? allocate(bytes) : std::nullopt;
    const std::optional<Held> old = std::exchange(blocks_[storage], std::nullopt);
    if (address) blocks_[storage] = {*address, pass_};
    if (!old) return;
    double busy_until = 0;
    for (auto [claim, last] = claims_.equal_range(storage); claim != last; ++claim) {
      busy_until = std::max(busy_until, drained_[claim->second]);
    }
    if (busy_until > 0) {
      claimed_.emplace(busy_until, old->address);
    } else {
      allocator_.free(old->address);
    }
  }

  std::optional<Address> allocate(std::int64_t bytes) {
    const int stream = step_.context_of(op_).stream;
    if (const auto address = allocator_.allocate(bytes, stream)) return address;
    retries_ = true;
    free_claimed(std::numeric_limits<double>::infinity());
    allocator_.release_cache();
    const auto address = allocator_.allocate(bytes, stream);
    if (!address) failing_op_ = op_;
    return address;
  }

  void use_workspaces(const Kernel& kernel) {
    // cuBLAS has one for each stream and thread, and autograd runs in a thread of its own.
    const Context& context = step_.context_of(op_);
    if (kernel.uses_blas &&
        blas_users_.emplace(context.stream, context.phase == Phase::kBackward).second) {
      allocate(blas_workspace_);
    }
    if (!(kernel.workspace > 0)) return;
    const auto bytes = static_cast<std::int64_t>(std::min(kernel.workspace, kLargestWorkspace));
    if (const auto address = allocate(bytes)) allocator_.free(*address);
  }

  void free_earlier_gradients() {
    for (Id storage = 0; storage < std::ssize(blocks_) && pass_ > 0; ++storage) {
      if (step_.holds_gradient[storage] && blocks_[storage] && blocks_[storage]->pass < pass_ &&
          trace_.storages[storage].before >= step_.first) {
        resize(storage, 0);
      }
    }
  }

  /// A block that `record_stream` gave to other streams is free once the host sees that they have
  /// passed the point at which it was dropped.
  void follow_timeline() {
    for (; !claims_.empty() && position_.span < timeline_.spans.size() &&
           timeline_.spans[position_.span].op < op_;
         ++position_.span) {
      const Span& span = timeline_.spans[position_.span];
      double& drained = drained_[step_.context_of(span.op).stream];
      drained = std::max(drained, span.end);
      free_claimed(timeline_.issued[position_.span]);
    }
  }

  void free_claimed(double now) {
    for (; !claimed_.empty() && claimed_.begin()->first <= now; claimed_.erase(claimed_.begin())) {
      allocator_.free(claimed_.begin()->second);
    }
  }

  const Work& work_;
  const Step& step_;
  const Trace& trace_;
  const Timeline& timeline_;
  std::int64_t blas_workspace_;
  CachingAllocator allocator_;
  std::vector<std::optional<Held>> blocks_;  ///< By storage.
  std::set<Id> gradients_freed_;             ///< Before these ops.
  std::optional<Id> changes_in_loop_;
  std::set<std::pair<int, bool>> blas_users_;
  std::multimap<Id, int> claims_;           ///< The streams that have recorded each storage.
  std::map<int, double> drained_;           ///< By stream, when the work issued so far ends.
  std::multimap<double, Address> claimed_;  ///< Dropped blocks, by the time when they are free.
  Position position_;
  Id op_ = 0;
  int pass_ = 0;
  Id failing_op_ = kNone;
  bool retries_ = false;
};

std::int64_t bytes_outside_allocator(const Trace& trace) {
  std::set<Id> communicators;
  for (const Call& call : trace.calls) {
    if (!call.collective || !call.collective->nccl || call.collective->group == kNone) continue;
    if (trace.groups[call.collective->group].ranks.size() > 1) {
      communicators.insert(call.collective->group);
    }
  }
  return kContextBytes + (std::ssize(communicators) * kCommunicatorBytes);
}

}  // namespace

Reservation reserve_memory(const Work& work, const Timeline& timeline, const Hardware& hardware) {
  const auto replay = [&](std::int64_t capacity) {
    return AllocationReplay(work, timeline, hardware, capacity).result();
  };
  const std::int64_t outside = bytes_outside_allocator(work.step.trace);
  const std::int64_t capacity = hardware.device.memory - outside;
  Reservation reservation = replay(capacity);
  if (!reservation.fits) {
    reservation.reserved = replay(std::numeric_limits<std::int64_t>::max()).reserved;
    reservation.retries = false;
  }
  reservation.outside = outside;
  return reservation;
}

}  // namespace shardlens::estimate
