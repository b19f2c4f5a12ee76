#include <algorithm>
#include <iterator>
#include <map>
#include <string>
#include <tuple>

#include "server/analysis/graph/passes.h"
#include "server/analysis/graph/schedule.h"

namespace shardlens::graph {
namespace {

using Nodes = Schedule::Nodes;

class Bucketing {
 public:
  explicit Bucketing(Graph& graph) : graph_(graph), schedule_(graph) {}

  void run() {
    std::map<Key, std::size_t> open;
    for (Id node = 0; node < std::ssize(graph_.nodes); ++node) {
      if (!communicates(node)) {
        continue;
      }
      const Collective& call = graph_.collective(graph_.nodes[node].collectives.front());
      if (call.kind != CollectiveKind::kAllGather && call.kind != CollectiveKind::kAllReduce &&
          call.kind != CollectiveKind::kReduceScatter) {
        continue;
      }
      const auto [entry, is_new] = open.try_emplace(
          {schedule_.segment(node), call.kind, call.group, call.dtype, call.reduce});
      if (is_new || !try_to_join(buckets_[entry->second], node, call)) {
        entry->second = buckets_.size();
        buckets_.emplace_back();
      }
      buckets_[entry->second].members.push_back(node);
      buckets_[entry->second].bytes += call.bytes;
    }
    merge();
  }

 private:
  using Key = std::tuple<Id, CollectiveKind, Id, std::string, std::string>;

  /// Its members stand next to each other. No move takes a collective past part of a bucket.
  struct Bucket {
    Nodes members;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] bool communicates(Id node) const { return !graph_.nodes[node].collectives.empty(); }

  /// Brings `node` to the end of the bucket, unless another collective would have to move too.
  bool try_to_join(const Bucket& bucket, Id node, const Collective& call) {
    if (bucket.bytes + call.bytes > kBucketBytes) {
      return false;
    }
    const auto is_collective = [this](Id other) { return communicates(other); };
    if (call.kind == CollectiveKind::kAllGather) {
      const Id first = schedule_.position(bucket.members.front());
      const Nodes needed = schedule_.ancestors({node}, first, is_collective);
      if (std::ranges::any_of(needed, is_collective)) {
        return false;
      }
      schedule_.hoist(needed, first);
      schedule_.hoist({node}, schedule_.position(bucket.members.back()) + 1);
      return true;
    }
    const Id last = schedule_.position(node);
    const Nodes dependent = schedule_.descendants(bucket.members, last, is_collective);
    if (std::ranges::any_of(dependent, is_collective)) {
      return false;
    }
    schedule_.sink(dependent, last);
    schedule_.sink(bucket.members, schedule_.position(node) - 1);
    return true;
  }

  void merge() {
    const auto append = [](Nodes& to, const Nodes& from) {
      to.insert(to.end(), from.begin(), from.end());
    };
    Nodes dropped;
    for (const Bucket& bucket : buckets_) {
      Node& merged = graph_.nodes[bucket.members.front()];
      for (auto member = bucket.members.begin() + 1; member != bucket.members.end(); ++member) {
        const Node& node = graph_.nodes[*member];
        merged.kind = Node::Kind::kBucket;
        append(merged.inputs, node.inputs);
        append(merged.outputs, node.outputs);
        append(merged.writes, node.writes);
        append(merged.collectives, node.collectives);
        dropped.push_back(*member);
      }
    }
    schedule_.commit(graph_, dropped);
  }

  Graph& graph_;
  Schedule schedule_;
  std::vector<Bucket> buckets_;
};

}  // namespace

void bucket_collectives(Graph& graph) { Bucketing(graph).run(); }

}  // namespace shardlens::graph
