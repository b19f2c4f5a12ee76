#include "server/cli/terminal.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include <fmt/format.h>
#include <unistd.h>

#include "server/cli/output/escape.h"
#include "server/workspace/files.h"
#include "server/workspace/setup_error.h"

namespace shardlens::cli {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

bool is_capable_terminal(int descriptor) {
  return isatty(descriptor) && environment_variable("TERM") != "dumb";
}

}  // namespace

void write_stdout(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw SetupError(fmt::format("cannot write the output: {}", std::strerror(errno)), "");
  }
}

void write_stderr(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); }

Palette Palette::of(int descriptor) {
  return {is_capable_terminal(descriptor) && environment_variable("NO_COLOR").empty()};
}

std::string Palette::operator()(Ink ink, std::string_view text) const {
  constexpr std::array kCodes = {"1", "2", "1;31", "1;33", "1;36", "1;32", "1;34"};
  if (!enabled || text.empty()) return std::string(text);
  return fmt::format("\x1b[{}m{}\x1b[0m", kCodes.at(static_cast<std::size_t>(ink)), text);
}

int display_width(std::string_view text) {
  // fmt knows which characters are wide, and tells by how much it pads.
  const std::size_t room = text.size();
  const std::size_t padding = fmt::formatted_size("{:{}}", text, room) - text.size();
  return static_cast<int>(room - padding);
}

std::vector<std::string> align_columns(const std::vector<std::vector<std::string>>& rows,
                                       std::string_view alignment) {
  std::vector<int> widths(alignment.size());
  for (const auto& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths.at(column) = std::max(widths.at(column), display_width(row[column]));
    }
  }
  std::vector<std::string> lines;
  for (const auto& row : rows) {
    std::string& line = lines.emplace_back();
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - display_width(row[column]), ' ');
      line += alignment[column] == '>' ? padding + row[column] : row[column] + padding;
      line += "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
  }
  return lines;
}

ProgressLine::ProgressLine() : live_(is_capable_terminal(STDERR_FILENO)) {}

ProgressLine::~ProgressLine() {
  if (live_) write_stderr(kEraseLine);
}

void ProgressLine::show(const Progress& progress) {
  const std::string line = printable(fmt::format("{}: {}", progress.target, progress.message));
  if (live_) {
    // Wrapping is turned off meanwhile, since only one row can be erased.
    write_stderr(fmt::format("{}\x1b[?7l[{}/{}] {}\x1b[?7h", kEraseLine, progress.done,
                             progress.total, line));
    return;
  }
  const std::string stage =
      progress.message.substr(0, progress.message.find_first_of("0123456789"));
  std::vector<std::string>& stages = logged_[progress.target];
  if (std::ranges::find(stages, stage) != stages.end()) return;
  stages.push_back(stage);
  write_stderr(fmt::format("shardlens: {}\n", line));
}

}  // namespace shardlens::cli
