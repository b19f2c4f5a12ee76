#include "server/analysis/estimate/allocator.h"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <sstream>

namespace shardlens::estimate {
namespace {

constexpr std::int64_t kMiB = 1 << 20;
constexpr std::int64_t kBlockUnit = 512;
constexpr std::int64_t kLargestSmallBlock = kMiB;
constexpr std::int64_t kSmallSegment = 2 * kMiB;
constexpr std::int64_t kLargeSegment = 20 * kMiB;
constexpr std::int64_t kLeastOwnSegment = 10 * kMiB;
/// No GPU has this much, so a larger tensor can count as this.
constexpr std::int64_t kLargestBlock = std::int64_t{1} << 42;
/// An expandable segment is address space, of which only the pages in use are reserved.
constexpr std::int64_t kExpandableSegment = kLargestBlock;

std::int64_t units_for(std::int64_t bytes, std::int64_t unit) { return (bytes + unit - 1) / unit; }

std::int64_t page_bytes(bool is_small) { return is_small ? kSmallSegment : kLargeSegment; }

}  // namespace

AllocatorOptions AllocatorOptions::parse(std::string_view text) {
  AllocatorOptions options;
  std::string packed(text);
  std::erase(packed, ' ');
  std::istringstream entries(packed);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const std::size_t colon = entry.find(':');
    const std::string name = entry.substr(0, colon);
    const std::string value = entry.substr(std::min(colon, entry.size() - 1) + 1);
    if (name == "expandable_segments") {
      options.expandable = value == "True";
    } else if (name == "max_split_size_mb") {
      int mebibytes = 0;
      std::from_chars(value.data(), value.data() + value.size(), mebibytes);
      options.max_split_bytes = mebibytes * kMiB;
    } else if (!name.empty() && !name.starts_with("pinned_") && entry != "backend:native") {
      options.ignored.push_back(name);
    }
  }
  return options;
}

std::optional<CachingAllocator::Address> CachingAllocator::allocate(std::int64_t bytes,
                                                                    int stream) {
  bytes = units_for(std::clamp<std::int64_t>(bytes, 1, kLargestBlock), kBlockUnit) * kBlockUnit;
  const Pool pool{stream, bytes <= kLargestSmallBlock};
  auto block = best_fit(pool, bytes);
  if (block == blocks_.end()) block = add_segment(pool, bytes);
  if (block == blocks_.end() || (options_.expandable && !map_pages(block, bytes))) {
    return std::nullopt;
  }
  free_.erase(key_of(block));
  block->second.is_free = false;
  const std::int64_t rest = block->second.bytes - bytes;
  const bool may_split = options_.max_split_bytes <= 0 || bytes < options_.max_split_bytes;
  if (pool.is_small || options_.expandable ? rest > 0 : may_split && rest > kLargestSmallBlock) {
    block->second.bytes = bytes;
    free_.insert(key_of(blocks_.emplace_hint(std::next(block), block->first + bytes,
                                             Block{rest, block->second.segment})));
  }
  return block->first;
}

void CachingAllocator::free(Address address) {
  auto block = blocks_.find(address);
  block->second.is_free = true;
  const auto can_merge = [&](Blocks::const_iterator other) {
    return other->second.is_free && other->second.segment == block->second.segment;
  };
  if (const auto next = std::next(block); next != blocks_.end() && can_merge(next)) {
    free_.erase(key_of(next));
    block->second.bytes += next->second.bytes;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && can_merge(std::prev(block))) {
    const auto previous = std::prev(block);
    free_.erase(key_of(previous));
    previous->second.bytes += block->second.bytes;
    blocks_.erase(std::exchange(block, previous));
  }
  free_.insert(key_of(block));
}

void CachingAllocator::release_cache() {
  for (auto entry = free_.begin(); entry != free_.end();) {
    const auto [pool, bytes, address] = *entry;
    Segment& segment = segments_[blocks_.at(address).segment];
    if (!options_.expandable && bytes == segment.bytes) {
      reserved_ -= bytes;
      blocks_.erase(address);
      entry = free_.erase(entry);
      continue;
    }
    const std::int64_t page = page_bytes(pool.is_small);
    const std::int64_t offset = address - segment.start;
    const std::int64_t end = std::min((offset + bytes) / page, std::ssize(segment.mapped));
    for (std::int64_t index = units_for(offset, page); index < end; ++index) {
      reserved_ -= segment.mapped[index] ? page : 0;
      segment.mapped[index] = false;
    }
    ++entry;
  }
}

CachingAllocator::FreeBlock CachingAllocator::key_of(Blocks::const_iterator block) const {
  return {segments_[block->second.segment].pool, block->second.bytes, block->first};
}

CachingAllocator::Blocks::iterator CachingAllocator::best_fit(Pool pool, std::int64_t bytes) {
  const auto smallest = free_.lower_bound({pool, bytes, 0});
  if (smallest == free_.end() || std::get<Pool>(*smallest) != pool) return blocks_.end();
  const auto [same_pool, available, address] = *smallest;
  const std::int64_t limit = options_.max_split_bytes;
  const bool is_too_large = limit > 0 && !options_.expandable &&
                            available >= (bytes < limit ? limit : bytes + kLargeSegment);
  return is_too_large ? blocks_.end() : blocks_.find(address);
}

CachingAllocator::Blocks::iterator CachingAllocator::add_segment(Pool pool, std::int64_t bytes) {
  if (options_.expandable) {
    bytes = kExpandableSegment;
  } else {
    bytes = bytes < kLeastOwnSegment ? page_bytes(pool.is_small)
                                     : units_for(bytes, kSmallSegment) * kSmallSegment;
    if (!reserve(bytes)) return blocks_.end();
  }
  const auto block = blocks_.emplace(next_address_, Block{bytes, segments_.size()}).first;
  segments_.push_back({pool, next_address_, bytes});
  next_address_ += bytes;
  free_.insert(key_of(block));
  return block;
}

bool CachingAllocator::map_pages(Blocks::const_iterator block, std::int64_t bytes) {
  Segment& segment = segments_[block->second.segment];
  const std::int64_t page = page_bytes(segment.pool.is_small);
  const std::int64_t offset = block->first - segment.start;
  const std::int64_t end = units_for(offset + bytes, page);
  segment.mapped.resize(std::max(end, std::ssize(segment.mapped)));
  const auto first = segment.mapped.begin() + (offset / page);
  const auto last = segment.mapped.begin() + end;
  if (!reserve(page * std::count(first, last, false))) return false;
  std::fill(first, last, true);
  return true;
}

bool CachingAllocator::reserve(std::int64_t bytes) {
  if (bytes > capacity_ - reserved_) return false;
  reserved_ += bytes;
  peak_reserved_ = std::max(peak_reserved_, reserved_);
  return true;
}

}  // namespace shardlens::estimate
