#include "server/analysis/estimate/estimate.h"

#include <catch2/catch.hpp>

#include "server/analysis/estimate/network.h"
#include "tests/server/analysis/captures.h"

namespace shardlens::testing {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

const Hardware& gpu(std::string_view name) {
  return *std::ranges::find(built_in_hardware(), name, &Hardware::name);
}

Estimate estimate_of(const Script& script, int world_size = 1, const Settings& settings = {}) {
  const auto result = analyze(capture_of("f(x)\ng(x)\n", script, world_size), settings).estimate;
  REQUIRE(result);
  return *result;
}

/// About 1.6 ms on an H100.
void multiply(TraceBuilder& run, const char* type = "bf16[8192, 8192]") {
  run.op("aten.mm.default", {run.tensor(type), run.tensor(type)}, type);
}

/// An NCCL all-reduce of 1 MiB that nothing has waited for. Returns the op.
Id start_all_reduce(TraceBuilder& run, Id mesh) {
  Call call{.name = "c10d.allreduce_.default", .kind = Call::Kind::kCollective, .writes = {0}};
  call.collective = {
      CollectiveKind::kAllReduce, run.group(mesh), kMiB, "f32", "sum", -1, {0}, true};
  return run.add_op(call, {run.tensor("f32[512, 512]")}, {});
}

/// On this link that all-reduce takes 1 ms between two ranks.
const Settings kSlowLink{.links = {{"tp", {.bandwidth = 1000.0 * kMiB, .latency = 0}}}};

TEST_CASE("collectives in a host take about what nccl-tests measured") {
  using Kind = CollectiveKind;
  // On 8 GPUs, from NVIDIA's aiconfigurator: microseconds at 1 and 32 MiB, bus GB/s at 512 MiB.
  const auto [name, kind, small, middle, bus] =
      GENERATE(table<std::string, Kind, double, double, double>({
          {"h100", Kind::kAllGather, 17, 126, 335},
          {"h100", Kind::kAllReduce, 25, 200, 445},
          {"h100", Kind::kAllToAll, 16, 125, 315},
          {"a100-80gb", Kind::kReduceScatter, 23, 210, 213},
          {"a100-80gb", Kind::kAllReduce, 39, 367, 222},
          {"b200", Kind::kAllGather, 19, 114, 617},
          {"b200", Kind::kAllReduce, 30, 168, 704},
      }));
  CollectiveSummary call{.kind = kind, .group_size = 8, .last_rank = 7};
  const Hardware& hardware = gpu(name);
  const auto seconds = [&](std::int64_t mebibytes) {
    call.bytes = mebibytes * kMiB;
    return estimate::nccl_seconds(call, hardware);
  };
  CAPTURE(name, kind);
  CHECK(seconds(1) * 1e6 == Approx(small).epsilon(0.4));
  CHECK(seconds(32) * 1e6 == Approx(middle).epsilon(0.4));
  const double moved = (kind == Kind::kAllReduce ? 2 : 1) * 512.0 * kMiB * 7 / 8;
  CHECK(moved / seconds(512) / 1e9 == Approx(bus).epsilon(0.1));
}

TEST_CASE("a group with one rank in each host has one network card") {
  CollectiveSummary call{.kind = CollectiveKind::kAllGather, .group_size = 8, .bytes = 1024 * kMiB};
  call.last_rank = 56;
  CHECK(896.0 * kMiB / estimate::nccl_seconds(call, {}) == Approx(47e9).epsilon(0.03));
}

TEST_CASE("a product's time follows its dtype, TF32, its alignment and the GPU") {
  const auto seconds = [](const char* type, bool tf32 = false, std::string_view name = "h100") {
    const auto script = [&](TraceBuilder& run, Id /*mesh*/) {
      multiply(run, type);
      run.fact("cuda_settings", {{"tf32_matmul", tf32}});
    };
    return estimate_of(script, 1, {.hardware = gpu(name)}).step_seconds;
  };
  const double half = seconds("bf16[8192, 8192]");
  CHECK(2 * 8192.0 * 8192 * 8192 / half == Approx(700e12).epsilon(0.1));
  CHECK(seconds("f32[8192, 8192]") > 10 * half);
  CHECK(seconds("f32[8192, 8192]", true) == Approx(2 * half).epsilon(0.05));
  CHECK(seconds("bf16[8191, 8191]") > 3 * half);
  CHECK(seconds("bf16[8192, 8192]", false, "a100-80gb") > 3 * half);
}

TEST_CASE("a collective is exposed only while no kernel runs") {
  const auto with = [](bool overlap) {
    const auto script = [&](TraceBuilder& run, Id mesh) {
      const Id call = start_all_reduce(run, mesh);
      if (overlap) multiply(run);
      run.trace.waits.push_back({call, -1, run.now()});
      if (!overlap) multiply(run);
      multiply(run);
    };
    return estimate_of(script, 2, kSlowLink);
  };
  const Estimate waiting = with(false);
  const Estimate overlapping = with(true);
  CHECK(waiting.ranks.at(0).exposed_seconds == Approx(1e-3));
  CHECK(overlapping.ranks.at(0).exposed_seconds < 2e-5);
  CHECK(waiting.step_seconds - overlapping.step_seconds == Approx(0.75e-3).epsilon(0.05));
}

TEST_CASE("a collective waits for its slowest member") {
  const auto script = [](TraceBuilder& run, Id mesh) {
    if (run.trace.rank == 1) multiply(run);
    run.trace.waits.push_back({start_all_reduce(run, mesh), -1, run.now()});
    if (run.trace.rank == 0) multiply(run);
  };
  const Estimate result = estimate_of(script, 2, kSlowLink);
  const double product = estimate_of([](TraceBuilder& run, Id) { multiply(run); }).step_seconds;
  CHECK(result.step_seconds == Approx((2 * product) + 1e-3).epsilon(0.03));
  CHECK(result.ranks.at(0).exposed_seconds == Approx(product + 1e-3).epsilon(0.03));
}

TEST_CASE("a stream waits for an event, and not for what follows it") {
  const auto script = [](TraceBuilder& run, Id /*mesh*/) {
    multiply(run);
    multiply(run);
    run.fact("stream_wait", {{"waiter", 1.0}, {"stream", 0.0}, {"until", 1.0}});
    run.context.stream = 1;
    multiply(run);
  };
  const auto spans = estimate_of(script).ranks.at(0).timeline.spans;
  REQUIRE(spans.size() == 3);
  CHECK(spans[2].start == spans[0].end);
  CHECK(spans[2].end - spans[2].start == Approx(2 * (spans[0].end - spans[0].start)));
}

TEST_CASE("tiny kernels wait for the host") {
  const Estimate result = estimate_of([](TraceBuilder& run, Id /*mesh*/) {
    for (int count = 0; count < 100; ++count)
      run.op("aten.sin.default", {run.tensor("f32[4]")}, "f32[4]");
  });
  const estimate::Span& last = result.ranks.at(0).timeline.spans.back();
  CHECK(result.step_seconds > 3 * 100 * last.cost());
}

TEST_CASE("a compiled chain reads and writes its tensor once") {
  const auto seconds = [](bool compiled) {
    const auto script = [&](TraceBuilder& run, Id /*mesh*/) {
      run.at("f(x)");
      Id value = run.tensor("f32[8192, 8192]");
      for (int count = 0; count < 4; ++count)
        value = run.op("aten.sin.default", {value}, "f32[8192, 8192]");
      if (compiled) run.fact("compiled", {{"first", 0.0}});
    };
    return estimate_of(script).step_seconds;
  };
  CHECK(seconds(true) / seconds(false) == Approx(0.28).epsilon(0.1));
}

TEST_CASE("an op without a cost model is named, and is not free") {
  const Estimate result = estimate_of([](TraceBuilder& run, Id /*mesh*/) {
    run.op("demo.cap.default", {run.tensor("f32[8192, 8192]")}, "f32[8192, 8192]");
  });
  CHECK(result.unknown_operators == Lines{"demo.cap"});
  CHECK(result.step_seconds > 512.0 * kMiB / Hardware().memory_bandwidth);
}

TEST_CASE("later steps have the optimizer's state, and the gradients until they are freed") {
  const auto reserved = [](bool frees_first, std::int64_t mebibytes = 80'000) {
    const auto script = [&](TraceBuilder& run, Id /*mesh*/) {
      constexpr const char* kType = "f32[256, 1024, 1024]";  // 1 GiB
      if (frees_first) run.fact("gradients_freed");
      run.at("f(x)");
      run.free(run.op("aten.ones.default", {}, kType));
      run.context.phase = Phase::kBackward;
      run.at("g(x)");
      if (!frees_first) run.fact("gradients_freed");
      run.role(run.op("aten.ones.default", {}, kType), Role::Kind::kGradient);
      run.context.phase = Phase::kOptimizer;
      run.role(run.op("aten.zeros.default", {}, kType), Role::Kind::kOptimizerState);
    };
    Settings settings;
    settings.hardware.device.memory = mebibytes * kMiB;
    return estimate_of(script, 1, settings);
  };
  CHECK(reserved(true).reservation().reserved == 2048 * kMiB);
  CHECK(reserved(false).reservation().reserved == 3072 * kMiB);
  CHECK(reserved(true, 3072).reservation().fits);
  // The CUDA context needs its share too.
  const Estimate full = reserved(false, 3072);
  CHECK_FALSE(full.reservation().fits);
  CHECK(full.reservation().reserved == 3072 * kMiB);
  CHECK(full.out_of_memory.range.begin.line == 1);
}

TEST_CASE("a block that another stream has recorded is not used again while that is busy") {
  const auto reserved = [](bool recorded) {
    const auto script = [&](TraceBuilder& run, Id /*mesh*/) {
      const Id first = run.op("aten.ones.default", {}, "f32[256, 1024, 1024]");
      run.context.stream = 1;
      run.free(run.op("aten.sum.default", {first}, "f32[]"));
      const double storage = run.trace.values[first].storage;
      if (recorded) run.fact("record_stream", {{"storage", storage}, {"stream", 1.0}});
      run.free(first);
      run.context.stream = 0;
      run.free(run.op("aten.ones.default", {}, "f32[256, 1024, 1024]"));
    };
    return estimate_of(script).reservation().reserved;
  };
  CHECK(reserved(true) - reserved(false) == 1024 * kMiB);
}

TEST_CASE("a run that ends inside its step has no estimate") {
  const Capture capture = capture_of("f(x)\n", [](TraceBuilder& run, Id /*mesh*/) {
    multiply(run);
    if (run.trace.rank == 1) run.trace.ending = Trace::Ending::kRaised;
  });
  CHECK(analyze(capture, {}).estimate == nullptr);
}

}  // namespace
}  // namespace shardlens::testing
