#include "server/workspace/suggestion.h"

#include <algorithm>
#include <cctype>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace shardlens {

int edit_distance(std::string_view from, std::string_view to);

std::string suggest(std::string_view written, const std::vector<std::string>& choices,
                    std::string_view plural) {
  const auto plain = [](std::string_view text) {
    std::string letters;
    for (const unsigned char letter : text) {
      if (letter != '-' && letter != '_') letters += static_cast<char>(std::tolower(letter));
    }
    return letters;
  };
  const std::string wanted = plain(written.substr(0, 200));
  const auto distance = [&](const std::string& choice) {
    return edit_distance(wanted, plain(choice));
  };
  const auto nearest = std::ranges::min_element(choices, {}, distance);
  if (nearest != choices.end() && distance(*nearest) <= std::ssize(wanted) / 4 + 1) {
    return fmt::format("did you mean `{}`?", *nearest);
  }
  return fmt::format("the {} are `{}`", plural, fmt::join(choices, "`, `"));
}

}  // namespace shardlens
