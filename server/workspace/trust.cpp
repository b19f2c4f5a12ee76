#include "server/workspace/trust.h"

#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>

#include <fmt/format.h>

#include "server/workspace/files.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

constexpr std::string_view kHeader = "# shardlens trusted folders, version 1";

}  // namespace

TrustStore::TrustStore(const fs::path& state)
    : entries_(state.empty() ? state : state / "trusted-folders") {}

bool TrustStore::is_trusted(const fs::path& folder) const {
  std::istringstream lines(try_read_file(entries_).value_or(""));
  std::string line;
  if (!std::getline(lines, line) || line != kHeader) return false;
  const fs::path wanted = resolved(folder);
  while (std::getline(lines, line)) {
    if (line.starts_with('/') && is_within(wanted, line)) return true;
  }
  return false;
}

void TrustStore::trust(const fs::path& folder) const {
  if (is_trusted(folder)) return;
  const std::string entry = resolved(folder).string();
  const auto refusal = [&](std::string_view cause, std::string help) {
    return SetupError(fmt::format("cannot remember that {} is trusted: {}", entry, cause),
                      std::move(help));
  };
  if (entry.find('\n') != std::string::npos) {
    throw refusal("its name holds a line break", "rename the folder");
  }
  const std::string old = try_read_file(entries_).value_or("");
  if (!old.empty() && !old.starts_with(fmt::format("{}\n", kHeader))) {
    throw refusal(fmt::format("{} is damaged, or from a newer shardlens", entries_.string()),
                  "delete that file, or update shardlens");
  }
  std::error_code ignored;
  fs::create_directories(entries_.parent_path(), ignored);
  // One appending write, so that two servers cannot lose each other's answers.
  std::ofstream stream(entries_, std::ios::app | std::ios::binary);
  stream << fmt::format("{}{}{}\n", old.empty() ? kHeader : "", old.ends_with('\n') ? "" : "\n",
                        entry);
  stream.close();
  if (!stream) {
    throw refusal("the list of trusted folders cannot be written",
                  "set XDG_STATE_HOME to a folder that you may write");
  }
}

}  // namespace shardlens
