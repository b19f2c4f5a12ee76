#include "server/cli/report/parts.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace shardlens::cli {

std::size_t Parts::add(const nlohmann::json& data) {
  const auto [entry, is_new] = numbers_.try_emplace(as_script_data(data), numbers_.size());
  if (is_new) {
    markup_ += fmt::format("<script type=\"application/json\" id=\"part-{}\">{}</script>\n",
                           entry->second, entry->first);
  }
  return entry->second;
}

std::string as_script_data(const nlohmann::json& data) {
  std::string text;
  for (const char character : data.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace)) {
    if (character == '<') {
      text += "\\u003c";
    } else {
      text += character;
    }
  }
  return text;
}

}  // namespace shardlens::cli
