#include "server/trace/fact.h"

namespace shardlens {
namespace {

template <typename T>
T field_or_default(const Fact& fact, std::string_view key) {
  const auto found = fact.fields.find(key);
  const T* field = found == fact.fields.end() ? nullptr : std::get_if<T>(&found->second);
  return field == nullptr ? T{} : *field;
}

}  // namespace

bool Fact::flag(std::string_view key) const { return field_or_default<bool>(*this, key); }

double Fact::number(std::string_view key) const { return field_or_default<double>(*this, key); }

std::optional<Id> Fact::index(std::string_view key, std::size_t limit) const {
  const double found = number(key);
  const bool is_valid = fields.contains(key) && found >= 0 && found < static_cast<double>(limit);
  return is_valid ? std::optional(static_cast<Id>(found)) : std::nullopt;
}

std::string Fact::text(std::string_view key) const {
  return field_or_default<std::string>(*this, key);
}

std::vector<std::string> Fact::list(std::string_view key) const {
  return field_or_default<std::vector<std::string>>(*this, key);
}

}  // namespace shardlens
