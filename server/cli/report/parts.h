#pragma once

#include <cstddef>
#include <map>
#include <string>

#include <nlohmann/json_fwd.hpp>

namespace shardlens::cli {

/// The bulk of a report's data. Ranks have most of it in common, so equal parts are kept once, and
/// the page parses each only when it is shown.
class Parts {
 public:
  /// Returns the number by which the page asks for it.
  std::size_t add(const nlohmann::json& data);
  /// An element for each part, in order.
  [[nodiscard]] const std::string& markup() const { return markup_; }

 private:
  std::map<std::string, std::size_t> numbers_;
  std::string markup_;
};

/// With no `<`, nothing in it can end the element that holds it.
std::string as_script_data(const nlohmann::json& data);

}  // namespace shardlens::cli
