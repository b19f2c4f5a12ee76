#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

namespace shardlens::estimate {

/// What PYTORCH_CUDA_ALLOC_CONF says.
struct AllocatorOptions {
  static AllocatorOptions parse(std::string_view text);

  bool expandable = false;
  std::int64_t max_split_bytes = 0;  ///< 0 for no limit.
  std::vector<std::string> ignored;  ///< The names of the options that the model does not have.
};

/// Follows the rules of torch's CUDA caching allocator, to learn how much memory it reserves.
class CachingAllocator {
 public:
  using Address = std::int64_t;

  /// It cannot reserve more than `capacity` bytes.
  CachingAllocator(AllocatorOptions options, std::int64_t capacity)
      : options_(std::move(options)), capacity_(capacity) {}

  /// None if there is no room. The caller may then `release_cache` and try again.
  std::optional<Address> allocate(std::int64_t bytes, int stream);
  void free(Address address);
  /// Gives back the segments, or the pages of expandable ones, that are wholly free.
  void release_cache();

  [[nodiscard]] std::int64_t reserved() const { return reserved_; }
  [[nodiscard]] std::int64_t peak_reserved() const { return peak_reserved_; }

 private:
  /// A block serves only the stream and the class of sizes that its segment was made for.
  struct Pool {
    int stream = 0;
    bool is_small = false;

    auto operator<=>(const Pool&) const = default;
  };
  struct Segment {
    Pool pool;
    Address start = 0;
    std::int64_t bytes = 0;
    std::vector<bool> mapped;  ///< Of an expandable one, by page.
  };
  struct Block {
    std::int64_t bytes = 0;
    std::size_t segment = 0;
    bool is_free = true;
  };
  using Blocks = std::map<Address, Block>;
  using FreeBlock = std::tuple<Pool, std::int64_t, Address>;

  [[nodiscard]] FreeBlock key_of(Blocks::const_iterator block) const;
  Blocks::iterator best_fit(Pool pool, std::int64_t bytes);
  Blocks::iterator add_segment(Pool pool, std::int64_t bytes);
  bool map_pages(Blocks::const_iterator block, std::int64_t bytes);
  bool reserve(std::int64_t bytes);

  AllocatorOptions options_;
  std::int64_t capacity_;
  std::int64_t reserved_ = 0;
  std::int64_t peak_reserved_ = 0;
  Address next_address_ = 0;
  std::vector<Segment> segments_;
  Blocks blocks_;
  std::set<FreeBlock> free_;
};

}  // namespace shardlens::estimate
