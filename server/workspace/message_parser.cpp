#include "server/workspace/message_parser.h"

#include <algorithm>
#include <cstddef>

#include <nlohmann/json.hpp>

namespace shardlens {

using nlohmann::json;

namespace {

constexpr std::string_view kRepeated = R"(,"repeated":true,"records":)";
constexpr std::size_t kLongestHead = 128;
constexpr std::size_t kMostKnown = 3;

}  // namespace

MessageParser::Message MessageParser::parse(std::string_view line) {
  const std::size_t head = line.substr(0, kLongestHead).find(kRepeated);
  if (head == std::string_view::npos || !line.ends_with('}')) {
    const auto fields = std::make_shared<const json>(json::parse(line));
    if (!fields->contains("records")) return {fields, nullptr};
    return {fields, {fields, &fields->at("records")}};
  }
  const auto fields =
      std::make_shared<const json>(json::parse(std::string(line.substr(0, head)) + '}'));
  line.remove_prefix(head + kRepeated.size());
  line.remove_suffix(1);
  return {fields, parse_once(line)};
}

std::shared_ptr<const json> MessageParser::parse_once(std::string_view text) {
  const auto found =
      std::ranges::find_if(known_, [&](const auto& each) { return each.first == text; });
  if (found == known_.end()) {
    known_.emplace_front(text, std::make_shared<const json>(json::parse(text)));
    if (known_.size() > kMostKnown) known_.pop_back();
  } else {
    std::rotate(known_.begin(), found, std::next(found));
  }
  return known_.front().second;
}

}  // namespace shardlens
