#include <catch2/catch.hpp>

#include "server/analysis/evidence.h"
#include "server/analysis/hangs/disagreements.h"
#include "tests/server/analysis/captures.h"

namespace shardlens::testing {
namespace {

using Found = std::vector<Disagreement::Kind>;
using enum CollectiveKind;

/// One rank's calls on groups of all ranks.
class Caller {
 public:
  Caller(TraceBuilder& run, Id mesh, bool nccl) : run_(run), world_(run.group(mesh)), nccl_(nccl) {
    run.at("call()");
  }

  [[nodiscard]] int rank() const { return run_.trace.rank; }

  Id new_group(const std::string& key) {
    Group group = run_.trace.groups[world_];
    group.key = key;
    run_.trace.groups.push_back(group);
    return static_cast<Id>(run_.trace.groups.size() - 1);
  }

  Id start(Collective collective) {
    collective.group = collective.group == kNone ? world_ : collective.group;
    collective.bytes = 16;
    collective.dtype = collective.dtype.empty() ? "f32" : collective.dtype;
    collective.nccl = nccl_;
    return run_.add_op(
        {.name = "c10d.call", .kind = Call::Kind::kCollective, .collective = collective},
        {run_.tensor("f32[4]")}, {});
  }

  void wait(Id op) {
    run_.trace.waits.push_back({.op = op, .before = static_cast<Id>(run_.trace.ops.size())});
  }

  void call(const Collective& collective) { wait(start(collective)); }
  void batch(Id first, Id last) { run_.trace.batches.push_back({first, last}); }

 private:
  TraceBuilder& run_;
  Id world_;
  bool nccl_;
};

Capture capture_calls(bool nccl, int world_size, const std::function<void(Caller&)>& script) {
  const auto write = [&](TraceBuilder& run, Id mesh) {
    Caller caller(run, mesh, nccl);
    script(caller);
  };
  return capture_of("call()\n", write, world_size);
}

std::vector<Disagreement> disagreements_in(const Capture& capture) {
  std::vector<const Trace*> traces;
  for (const auto& [rank, trace] : capture.ranks) traces.push_back(trace.get());
  const Settings settings;
  return find_disagreements(traces, Evidence(capture, settings).sources());
}

Found replay(bool nccl, const std::function<void(Caller&)>& script) {
  Found kinds;
  for (const Disagreement& found : disagreements_in(capture_calls(nccl, 2, script))) {
    kinds.push_back(found.kind);
  }
  return kinds;
}

TEST_CASE("a ring of blocking sends is one cycle, which shows every rank") {
  const int size = GENERATE(2, 3, 7);
  const Capture capture = capture_calls(GENERATE(false, true), size, [&](Caller& own) {
    own.call({.kind = kSend, .peer = (own.rank() + 1) % size});
    own.call({.kind = kRecv, .peer = (own.rank() + size - 1) % size});
  });
  const std::vector<Disagreement> found = disagreements_in(capture);
  REQUIRE(found.size() == 1);
  CHECK(found[0].kind == Disagreement::Kind::kCycle);
  CHECK(std::ssize(found[0].others) == size - 2);
}

TEST_CASE("sends that cross end on Gloo, and on NCCL only in a batch") {
  const bool nccl = GENERATE(false, true);
  const bool batched = GENERATE(false, true);
  const Found found = replay(nccl, [&](Caller& own) {
    const Id send = own.start({.kind = kSend, .peer = 1 - own.rank()});
    const Id receive = own.start({.kind = kRecv, .peer = 1 - own.rank()});
    if (batched) own.batch(send, receive);
    own.wait(send);
    own.wait(receive);
  });
  CHECK(found == (nccl && !batched ? Found{Disagreement::Kind::kCycle} : Found{}));
}

TEST_CASE("two groups in opposite order hang where each call is waited for") {
  const bool waits_at_once = GENERATE(false, true);
  const Found found = replay(false, [&](Caller& own) {
    const std::vector groups = {own.new_group("a"), own.new_group("b")};
    const Id first = own.start({.kind = kAllReduce, .group = groups[own.rank()]});
    if (waits_at_once) own.wait(first);
    own.call({.kind = kAllReduce, .group = groups[1 - own.rank()]});
    own.wait(first);
  });
  CHECK(found == (waits_at_once ? Found{Disagreement::Kind::kCycle} : Found{}));
}

TEST_CASE("only Gloo tells messages apart by their tags") {
  const bool nccl = GENERATE(false, true);
  const Found found = replay(nccl, [&](Caller& own) {
    const CollectiveKind kind = own.rank() == 0 ? kSend : kRecv;
    const Id first = own.start({.kind = kind, .peer = 1 - own.rank(), .tag = own.rank()});
    own.call({.kind = kind, .peer = 1 - own.rank(), .tag = 1 - own.rank()});
    own.wait(first);
  });
  CHECK(found == (nccl ? Found{Disagreement::Kind::kTag} : Found{}));
}

TEST_CASE("the two ends of a message agree in dtype, and an all-to-all in its splits") {
  CHECK(replay(true, [](Caller& own) {
          own.call(own.rank() == 0 ? Collective{.kind = kSend, .dtype = "i32", .peer = 1}
                                   : Collective{.kind = kRecv, .peer = 0});
        }) == Found{Disagreement::Kind::kPayload});
  const std::int64_t expected = GENERATE(8, 12);
  CHECK(replay(true, [&](Caller& own) {
          own.call({.kind = kAllToAll,
                    .sent = {4, 12},
                    .received = own.rank() == 0 ? std::vector<std::int64_t>{4, 4}
                                                : std::vector<std::int64_t>{expected, 12}});
        }) == (expected == 12 ? Found{} : Found{Disagreement::Kind::kSplits}));
}

}  // namespace
}  // namespace shardlens::testing
