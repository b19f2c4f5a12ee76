#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>

namespace shardlens::syntax {

/// The standard library's hash of a sequence of strings and numbers. It is the same in every run of
/// one build of the program, so it may name a cache entry, but must not be stored for users.
class Hash {
 public:
  Hash& add(std::uint64_t number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
    return *this;
  }
  template <typename Enum>
    requires std::is_enum_v<Enum>
  Hash& add(Enum kind) {
    return add(static_cast<std::uint64_t>(kind));
  }
  Hash& add(std::string_view text) {
    add(text.size()).bytes_.append(text);
    return *this;
  }
  /// Keeps the memory, for a loop over many ops.
  Hash& clear() {
    bytes_.clear();
    return *this;
  }
  [[nodiscard]] std::uint64_t value() const { return std::hash<std::string>{}(bytes_); }

 private:
  std::string bytes_;
};

}  // namespace shardlens::syntax
