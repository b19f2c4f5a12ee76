#pragma once

#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <nlohmann/json_fwd.hpp>

namespace shardlens {

/// Parses a worker's messages. Each run from a snapshot repeats the records of the script's set-up,
/// and parsing those again would take longer than the rest of its answer.
class MessageParser {
 public:
  struct Message {
    std::shared_ptr<const nlohmann::json> fields;
    std::shared_ptr<const nlohmann::json> records;  ///< Null unless it has some.
  };

  /// Throws nlohmann's errors.
  [[nodiscard]] Message parse(std::string_view line);

 private:
  [[nodiscard]] std::shared_ptr<const nlohmann::json> parse_once(std::string_view text);

  std::deque<std::pair<std::string, std::shared_ptr<const nlohmann::json>>> known_;
};

}  // namespace shardlens
