#include "server/lsp/choices.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <system_error>

#include <nlohmann/json.hpp>

#include "protocol/json_rpc.h"
#include "server/workspace/files.h"
#include "server/workspace/folders.h"

namespace shardlens::lsp {
namespace {

constexpr std::size_t kKeptChoices = 200;

/// Empty for a user without a home. Another format gets another name.
std::filesystem::path choices_file() {
  const std::filesystem::path folder = state_folder();
  return folder.empty() ? folder : folder / "choices-1.json";
}

}  // namespace

std::vector<Choice> recall_choices() {
  std::vector<Choice> choices;
  try {
    for (const Json& each : Json::parse(try_read_file(choices_file()).value_or("[]"))) {
      choices.push_back(
          {each.at("target"), std::max(each.at("rank").get<int>(), 0), each.at("file")});
    }
  } catch (const Json::exception&) {
    choices.clear();
  }
  return choices;
}

void remember_choice(const Choice& choice) {
  const std::filesystem::path file = choices_file();
  std::vector<Choice> choices = recall_choices();
  if (file.empty() || (!choices.empty() && choices.front() == choice)) return;
  std::erase_if(choices, [&](const Choice& other) { return other.target == choice.target; });
  choices.insert(choices.begin(), choice);
  choices.resize(std::min(choices.size(), kKeptChoices));
  Json list = Json::array();
  for (const auto& [target, rank, looked_at] : choices) {
    list.push_back({{"target", target}, {"rank", rank}, {"file", looked_at}});
  }
  std::error_code ignored;
  std::filesystem::create_directories(file.parent_path(), ignored);
  try {
    write_file_atomically(file, list.dump(1, ' ', false, Json::error_handler_t::replace));
  } catch (const SetupError&) {
    return;
  }
}

}  // namespace shardlens::lsp
