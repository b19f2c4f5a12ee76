#include "server/workspace/suggestion.h"

#include <algorithm>
#include <cctype>
#include <system_error>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/wording.h"

namespace shardlens {

namespace {

/// Without case, separators and what is not ASCII: the things that people and systems vary.
std::string bare_letters(std::string_view text) {
  std::string letters;
  for (const unsigned char letter : text.substr(0, 200)) {
    if (letter == '-' || letter == '_' || letter >= 0x80) continue;
    letters += static_cast<char>(std::tolower(letter));
  }
  return letters;
}

/// macOS writes an accent as a character of its own, from U+0300 on.
bool has_separate_accent(std::string_view name) { return name.find('\xCC') != name.npos; }

}  // namespace

std::string nearest_choice(std::string_view written, std::span<const std::string> choices) {
  const std::string wanted = bare_letters(written);
  const auto distance = [&](const std::string& choice) {
    return edit_distance(wanted, bare_letters(choice));
  };
  const auto nearest = std::ranges::min_element(choices, {}, distance);
  const bool close = nearest != choices.end() && distance(*nearest) <= std::ssize(wanted) / 4 + 1;
  return close && !wanted.empty() ? *nearest : "";
}

std::string suggest(std::string_view written, const std::vector<std::string>& choices,
                    std::string_view plural) {
  const std::string nearest = nearest_choice(written, choices);
  return nearest.empty() ? fmt::format("the {} are `{}`", plural, fmt::join(choices, "`, `"))
                         : fmt::format("did you mean `{}`?", nearest);
}

std::string suggest_path(const std::filesystem::path& missing, std::string otherwise) {
  std::error_code error;
  std::filesystem::path part = missing;
  while (part.has_relative_path() && !std::filesystem::exists(part.parent_path(), error)) {
    part = part.parent_path();
  }
  std::vector<std::string> names;
  for (std::filesystem::directory_iterator entry(part.parent_path(), error);
       !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    if (entry->path() != part) names.push_back(entry->path().filename().string());
  }
  const std::string written = part.filename().string();
  const std::string nearest = nearest_choice(written, names);
  if (nearest.empty()) return otherwise;
  const bool looks_alike = has_separate_accent(written) != has_separate_accent(nearest);
  return fmt::format("did you mean `{}`?{}", nearest,
                     looks_alike ? " Its accents are encoded in another way" : "");
}

}  // namespace shardlens
