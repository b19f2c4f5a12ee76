#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "server/trace/trace.h"

/// The reader's parts: checked access to a record's fields, and the records that are objects.
/// Every function throws `BadRecord`; `what` names the field in its message.
namespace shardlens::record_fields {

using Json = nlohmann::json;

[[noreturn]] void refuse(std::string_view what, std::string_view problem);

std::int64_t integer(const Json& field, std::string_view what, std::int64_t least,
                     std::int64_t most);
/// An `int` that is not negative.
int natural(const Json& field, std::string_view what);
/// A number of bytes or elements, small enough to be added up without overflow.
std::int64_t amount(const Json& field, std::string_view what);
/// An index into a table of `size` entries.
Id id(const Json& field, std::string_view what, std::size_t size);
/// The same, or kNone.
Id optional_id(const Json& field, std::string_view what, std::size_t size);
bool boolean(const Json& field, std::string_view what);
const std::string& text(const Json& field, std::string_view what);
const Json& array(const Json& field, std::string_view what);
const Json& member(const Json& object, const char* key);

/// The enumerator whose position in `names` the field spells.
template <typename Enum, std::size_t N>
Enum choice(const Json& field, std::string_view what,
            const std::array<std::string_view, N>& names) {
  const std::string& name = text(field, what);
  for (std::size_t index = 0; index < N; ++index) {
    if (names[index] == name) {
      return static_cast<Enum>(index);
    }
  }
  refuse(what, "has the unknown value `" + name + "`");
}

Group read_group(const Json& object);
Mesh read_mesh(const Json& object, const Trace& trace);
TensorType read_type(const Json& object, const Trace& trace);
Call read_call(const Json& object, const Trace& trace);
Role read_role(const Json& object, const Trace& trace);
Fact read_fact(const Json& object, const Trace& trace);

}  // namespace shardlens::record_fields
