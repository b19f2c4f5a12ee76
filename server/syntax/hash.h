#pragma once

#include <cstdint>
#include <string_view>

namespace shardlens::syntax {

/// FNV-1a over a sequence of strings and numbers. Unlike `std::hash`, it is the same everywhere.
class Hash {
 public:
  Hash& add(std::uint64_t number) {
    for (int shift = 0; shift < 64; shift += 8) add_byte(number >> shift);
    return *this;
  }
  Hash& add(std::string_view text) {
    for (const char character : text) add_byte(character);
    add_byte(0xff);  // Not in UTF-8, so "ab", "c" differs from "a", "bc".
    return *this;
  }
  [[nodiscard]] std::uint64_t value() const { return value_; }

 private:
  void add_byte(std::uint8_t byte) { value_ = (value_ ^ byte) * 0x100000001b3U; }

  std::uint64_t value_ = 0xcbf29ce484222325U;
};

}  // namespace shardlens::syntax
