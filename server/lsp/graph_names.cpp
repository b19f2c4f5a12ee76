#include "server/lsp/graph_names.h"

#include <array>
#include <charconv>
#include <cstddef>
#include <string_view>

#include <fmt/format.h>

#include "server/lsp/generated_documents.h"

namespace shardlens::lsp {
namespace {

// In the order of their enumerations.
constexpr std::array kPartWords = {"joint", "forward", "backward"};
constexpr std::array kLevelWords = {"", ".local"};
constexpr std::array kPassWords = {"", ".bucket", ".prefetch"};
constexpr std::array kSourceWords = {".auto", ".exported", ""};

}  // namespace

std::string name_of_graph(const GraphChoice& choice) {
  const GraphOptions& options = choice.options;
  const auto word = [](const auto& words, auto value) {
    return words.at(static_cast<std::size_t>(value));
  };
  return GeneratedDocuments::name_for(
      "graph", fmt::format("{}{}{}{}{}.shardlens", word(kPartWords, options.part),
                           word(kLevelWords, options.level), word(kPassWords, options.pass),
                           word(kSourceWords, options.source),
                           choice.rank ? fmt::format(".rank{}", *choice.rank) : ""));
}

std::optional<GraphChoice> graph_named(const std::string& name) {
  GraphChoice choice;
  const auto read = [&]<typename Value>(const auto& words, Value& value) {
    for (std::size_t index = 0; index < words.size(); ++index) {
      const std::string_view word = words[index];
      if (!word.empty() && name.find(word) != std::string::npos) value = static_cast<Value>(index);
    }
  };
  read(kPartWords, choice.options.part);
  read(kLevelWords, choice.options.level);
  read(kPassWords, choice.options.pass);
  read(kSourceWords, choice.options.source);
  constexpr std::string_view kRank = ".rank";
  if (const std::size_t at = name.find(kRank); at != std::string::npos) {
    std::from_chars(name.data() + at + kRank.size(), name.data() + name.size(),
                    choice.rank.emplace());
  }
  return choice.rank.value_or(0) >= 0 && name_of_graph(choice) == name ? std::optional(choice)
                                                                       : std::nullopt;
}

}  // namespace shardlens::lsp
