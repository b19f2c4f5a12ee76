#include "server/analysis/estimate/timeline.h"

#include <algorithm>
#include <map>
#include <utility>

#include "server/analysis/cost.h"
#include "server/analysis/estimate/gradient_buckets.h"
#include "server/analysis/estimate/intervals.h"
#include "server/analysis/estimate/task_graph.h"
#include "server/analysis/hangs/meetings.h"

namespace shardlens::estimate {
namespace {

using Task = TaskGraph::Task;

/// NCCL's kernels take multiprocessors and memory bandwidth. A kernel loses this share of the time
/// for which it runs beside them.
constexpr double kCollectiveInterference = 0.25;
/// The host cannot be further ahead of a stream than so many launches.
constexpr std::size_t kLaunchQueue = 1024;
constexpr double kSynchronizeSeconds = 10e-6;
constexpr int kHost = -1;
constexpr int kAllStreams = -1;
constexpr std::size_t kMostStreams = 1 << 30;

/// A span, before it has its times.
struct Launch {
  Id op = kNone;
  Task issue = TaskGraph::kOrigin;
  Task begin = TaskGraph::kOrigin;
  Task run = TaskGraph::kOrigin;  ///< The same as `begin`, for a kernel.

  [[nodiscard]] bool is_collective() const { return begin != run; }
};

/// The tasks of a stream, in order.
class Stream {
 public:
  [[nodiscard]] Task last() const { return tasks_.back().second; }
  /// The task at which an event stands that was recorded when `ops` ops had begun.
  [[nodiscard]] Task event_at(Id ops) const {
    return std::prev(std::ranges::upper_bound(tasks_, ops, {}, &Entry::first))->second;
  }
  /// The task that must have ended before the queue has room for another.
  [[nodiscard]] Task blocker() const {
    return tasks_[tasks_.size() - std::min(tasks_.size(), kLaunchQueue)].second;
  }
  /// `ops` ops have begun, with that of the task.
  void append(Id ops, Task task) { tasks_.emplace_back(ops, task); }

 private:
  using Entry = std::pair<Id, Task>;
  std::vector<Entry> tasks_ = {{0, TaskGraph::kOrigin}};
};

/// NCCL runs the calls of a communicator in order, and those of a batch at once.
struct Communicator {
  Id batch = kNone;
  Task before_batch = TaskGraph::kOrigin;
  Task last = TaskGraph::kOrigin;
};

/// Adds the tasks of one rank to the graph.
class RankPlan {
 public:
  /// `transfers` has the task of each meeting, once a member has come to it.
  RankPlan(const Work& work, const hangs::Meetings::Rank& calls, const Settings& settings,
           TaskGraph& graph, std::vector<Task>& transfers)
      : work_(work), trace_(work.step.trace), settings_(settings), graph_(graph) {
    const Step& step = work.step;
    for (const hangs::StartedCall& call : calls.calls) calls_[call.op] = &call;
    const std::map<Id, Bucket> buckets = later_buckets(step);
    auto fact = std::ranges::lower_bound(trace_.facts, step.first, {}, &Fact::before);
    auto wait = std::ranges::lower_bound(trace_.waits, step.first, {}, &Wait::before);
    for (Id op = step.first; op < step.end; ++op) {
      for (; wait != trace_.waits.end() && wait->before <= op; ++wait) await(*wait);
      for (; fact != trace_.facts.end() && fact->before <= op; ++fact) {
        if (fact->kind == "stream_wait") await(*fact);
      }
      const Kernel& kernel = work.kernel_of(op);
      unspent_ += kernel.host_seconds;
      if (kernel.seconds > 0) launch(op, kernel);
      if (kernel.blocks_host) synchronize(stream_of(op).last());
      if (const auto bucket = buckets.find(op); bucket != buckets.end()) {
        communicate(bucket->second, op, transfers);
      } else if (trace_.calls[trace_.ops[op].call].collective && step.repeats(op)) {
        communicate({op, trace_.calls[trace_.ops[op].call].collective->bytes}, op, transfers);
      }
    }
    advance_host();
  }

  /// Lengthens the kernels that share the GPU in the graph's present schedule. False if none does.
  bool add_interference() {
    std::vector<Intervals::Interval> transfers;
    std::map<int, std::vector<Intervals::Interval>> kernels;
    for (const Launch& launch : launches_) {
      (launch.is_collective() ? transfers : kernels[stream_id(launch.op)])
          .emplace_back(graph_.start(launch.run), graph_.end(launch.run));
    }
    if (transfers.empty() && kernels.size() <= 1) return false;
    const Intervals communicating(std::move(transfers));
    std::map<int, Intervals> computing;
    for (auto& [stream, intervals] : kernels) computing.emplace(stream, std::move(intervals));
    for (const Launch& launch : launches_) {
      if (launch.is_collective()) continue;
      const double start = graph_.start(launch.run);
      const double end = graph_.end(launch.run);
      double lost = kCollectiveInterference * communicating.within(start, end);
      for (const auto& [stream, intervals] : computing) {
        if (stream != stream_id(launch.op)) lost += intervals.within(start, end);
      }
      graph_.seconds(launch.run) += lost;
    }
    return true;
  }

  [[nodiscard]] Timeline timeline() const {
    Timeline result{.end = graph_.end(host_)};
    for (const Launch& launch : launches_) {
      result.spans.push_back(
          {launch.op, launch.is_collective(), graph_.start(launch.begin), graph_.end(launch.run)});
      result.issued.push_back(graph_.end(launch.issue));
      result.end = std::max(result.end, result.spans.back().end);
    }
    return result;
  }

 private:
  [[nodiscard]] int stream_id(Id op) const { return work_.step.context_of(op).stream; }
  Stream& stream_of(Id op) { return streams_[stream_id(op)]; }

  Task advance_host(Task blocker = TaskGraph::kOrigin) {
    return host_ = graph_.add(std::exchange(unspent_, 0), {host_, blocker});
  }

  void synchronize(Task task) { host_ = graph_.add(kSynchronizeSeconds, {advance_host(), task}); }

  void hold(Stream& stream, Id ops, Task task) {
    stream.append(ops, graph_.add(0, {stream.last(), task}));
  }

  void launch(Id op, const Kernel& kernel) {
    Stream& stream = stream_of(op);
    const Task issue = advance_host(stream.blocker());
    const Task run = graph_.add(kernel.seconds, {issue, stream.last()});
    stream.append(op + 1, run);
    launches_.push_back({op, issue, run, run});
  }

  /// Starts all or a part of a collective, after the op `now`.
  void communicate(const Bucket& part, Id now, std::vector<Task>& transfers) {
    const auto found = calls_.find(part.collective);
    if (found == calls_.end()) return;
    const hangs::StartedCall& call = *found->second;
    const Collective& collective = *call.collective;
    const Task issue = advance_host();
    const Task ready = graph_.add(0, {issue, stream_of(now).last()});
    // An early bucket is no call of the trace, so the ranks do not meet in it.
    Task own = TaskGraph::kOrigin;
    Task& transfer = now == call.op ? transfers[call.meeting] : own;
    if (transfer == TaskGraph::kOrigin) transfer = graph_.add(0, {});
    graph_.follow(transfer, ready);
    CollectiveSummary summary = summarize_collective(trace_, call.op);
    summary.bytes = part.bytes;
    graph_.seconds(transfer) =
        std::max(graph_.seconds(transfer), traffic_of(summary, settings_).seconds);
    launches_.push_back({call.op, issue, ready, transfer});
    started_[call.op] = transfer;

    if (collective.nccl || !hangs::is_message(collective)) {
      const bool is_pair = hangs::is_message(collective) && !call.batched &&
                           !trace_.groups[collective.group].connected;
      Communicator& communicator = communicators_[{call.group, is_pair ? call.peer : -1}];
      if (std::exchange(communicator.batch, call.batch) != call.batch || !call.batched) {
        communicator.before_batch = communicator.last;
      }
      graph_.follow(ready, communicator.before_batch);
      communicator.last = graph_.add(0, {communicator.last, transfer});
    }
    if (collective.kind == CollectiveKind::kBarrier || collective.dtype == "object") {
      synchronize(transfer);
    }
  }

  void await(const Wait& wait) {
    const auto started = started_.find(wait.op);
    if (started == started_.end()) return;
    if (!calls_.at(wait.op)->collective->nccl && work_.step.uses_gpu) {
      synchronize(started->second);
      return;
    }
    // A call that is not asynchronous waits at once, before the script can change the stream.
    hold(stream_of(wait.before == wait.op + 1 ? wait.op : wait.before), wait.before,
         started->second);
  }

  void await(const Fact& fact) {
    const int awaited = fact.index("stream", kMostStreams).value_or(kAllStreams);
    const int waiter = fact.index("waiter", kMostStreams).value_or(kHost);
    const Id until = fact.index("until", fact.before).value_or(fact.before);
    const Task event = graph_.add(0, {});
    for (const auto& [id, stream] : streams_) {
      if (awaited == id || awaited == kAllStreams) graph_.follow(event, stream.event_at(until));
    }
    if (waiter == kHost) {
      synchronize(event);
    } else {
      hold(streams_[waiter], fact.before, event);
    }
  }

  const Work& work_;
  const Trace& trace_;
  const Settings& settings_;
  TaskGraph& graph_;
  std::map<Id, const hangs::StartedCall*> calls_;
  std::map<Id, Task> started_;
  std::map<int, Stream> streams_;
  std::map<std::pair<int, int>, Communicator> communicators_;  ///< By group, and a pair's peer.
  std::vector<Launch> launches_;
  Task host_ = TaskGraph::kOrigin;
  double unspent_ = 0;  ///< The host's seconds since its last task.
};

void find_exposed_parts(Timeline& timeline) {
  std::vector<Intervals::Interval> kernels;
  std::vector<Span*> collectives;
  for (Span& span : timeline.spans) {
    if (span.is_collective) {
      collectives.push_back(&span);
    } else {
      kernels.emplace_back(span.start, span.end);
    }
  }
  const Intervals computing(std::move(kernels));
  std::ranges::stable_sort(collectives, {}, &Span::start);
  double counted = 0;
  for (Span* span : collectives) {
    const double start = std::max(span->start, counted);
    if (start >= span->end) continue;
    span->exposed = std::max(0.0, span->end - start - computing.within(start, span->end));
    counted = span->end;
  }
}

}  // namespace

std::optional<std::vector<Timeline>> play(std::span<const Work> ranks, const Settings& settings) {
  std::vector<const Trace*> traces;
  for (const Work& work : ranks) traces.push_back(&work.step.trace);
  const hangs::Meetings meetings(traces);
  TaskGraph graph;
  std::vector<Task> transfers(meetings.meetings.size(), TaskGraph::kOrigin);
  std::vector<RankPlan> plans;
  plans.reserve(ranks.size());
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    plans.emplace_back(ranks[rank], meetings.ranks[rank], settings, graph, transfers);
  }
  if (!graph.schedule()) return std::nullopt;
  bool interferes = false;
  for (RankPlan& plan : plans) interferes = plan.add_interference() || interferes;
  if (interferes) graph.schedule();

  std::vector<Timeline> timelines;
  for (const RankPlan& plan : plans) find_exposed_parts(timelines.emplace_back(plan.timeline()));
  return timelines;
}

}  // namespace shardlens::estimate
