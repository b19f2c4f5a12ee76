#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "server/trace/tensor_type.h"

namespace shardlens {

/// Something rare that the worker observed: an exception, a graph break, a key of a parallel plan.
/// docs/protocol.md lists the kinds and their fields. An absent field reads as empty, 0 or false.
struct Fact {
  using Field = std::variant<bool, double, std::string, std::vector<std::string>>;

  std::string kind;
  Id frame = kNone;  ///< The user's stack, if there was one.
  Id op = kNone;     ///< The op that it is about, if any.
  Id before = 0;     ///< How many ops had begun.
  std::map<std::string, Field, std::less<>> fields;

  [[nodiscard]] bool flag(std::string_view key) const;
  [[nodiscard]] double number(std::string_view key) const;
  /// A field that counts or names something, if it is from 0 up to, and without, `limit`. The
  /// reader does not check the ids in a fact's own fields.
  [[nodiscard]] std::optional<Id> index(std::string_view key, std::size_t limit) const;
  [[nodiscard]] std::string text(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> list(std::string_view key) const;
};

}  // namespace shardlens
