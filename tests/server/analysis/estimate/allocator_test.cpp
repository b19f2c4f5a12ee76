#include "server/analysis/estimate/allocator.h"

#include <catch2/catch.hpp>

namespace shardlens::estimate {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

CachingAllocator allocator_of(std::int64_t mebibytes, std::string_view options = "") {
  return {AllocatorOptions::parse(options), mebibytes * kMiB};
}

TEST_CASE("a segment's size follows from that of the first block") {
  const auto [bytes, reserved] = GENERATE(table<std::int64_t, std::int64_t>(
      {{1, 2}, {kMiB, 2}, {kMiB + 1, 20}, {10 * kMiB, 10}, {(10 * kMiB) + 1, 12}}));
  CachingAllocator allocator = allocator_of(100);
  REQUIRE(allocator.allocate(bytes, 0));
  CHECK(allocator.reserved() == reserved * kMiB);
}

TEST_CASE("freed neighbours merge, and serve only their own stream") {
  CachingAllocator allocator = allocator_of(100);
  const auto first = *allocator.allocate(8 * kMiB, 0);
  const auto second = *allocator.allocate(8 * kMiB, 0);
  allocator.free(first);
  allocator.free(second);
  allocator.free(*allocator.allocate(18 * kMiB, 0));
  CHECK(allocator.reserved() == 20 * kMiB);
  allocator.allocate(18 * kMiB, 1);
  CHECK(allocator.reserved() == 38 * kMiB);
}

TEST_CASE("a small block pins a large segment, unless segments expand or are not split") {
  const auto [options, fits] = GENERATE(table<std::string, bool>(
      {{"", false}, {"expandable_segments:True", true}, {"max_split_size_mb: 32", true}}));
  CachingAllocator allocator = allocator_of(120, options);
  allocator.free(*allocator.allocate(80 * kMiB, 0));
  REQUIRE(allocator.allocate(4 * kMiB, 0));
  CHECK_FALSE(allocator.allocate(100 * kMiB, 1));
  allocator.release_cache();
  CHECK(allocator.allocate(100 * kMiB, 1).has_value() == fits);
  CHECK(allocator.peak_reserved() <= 120 * kMiB);
}

TEST_CASE("an option that the model lacks is named") {
  const auto options = AllocatorOptions::parse("backend:cudaMallocAsync,,pinned_num_threads:8,x");
  CHECK(options.ignored == std::vector<std::string>{"backend", "x"});
}

}  // namespace
}  // namespace shardlens::estimate
