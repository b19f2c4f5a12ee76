#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "server/workspace/capture_request.h"

namespace shardlens::cli {

/// Throws SetupError when the text cannot be written, as on a full disk.
void write_stdout(std::string_view text);
void write_stderr(std::string_view text);

enum class Ink : std::uint8_t { kBold, kDim, kRed, kYellow, kCyan, kGreen, kBlue };

/// Colours text, or leaves it plain.
struct Palette {
  bool enabled = false;

  /// Enabled when `descriptor` is a terminal that has colours, unless NO_COLOR is set.
  static Palette of(int descriptor);
  [[nodiscard]] std::string operator()(Ink ink, std::string_view text) const;
};

/// How many columns of a terminal printable `text` takes.
int display_width(std::string_view text);

/// A line for each row, with its cells in columns. `alignment` has `<` or `>` for each column.
std::vector<std::string> align_columns(const std::vector<std::vector<std::string>>& rows,
                                       std::string_view alignment);

/// Shows progress on stderr: on a terminal as one line that is gone in the end, in a log as a line
/// for each stage of each target.
class ProgressLine {
 public:
  ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void show(const Progress& progress);

 private:
  bool live_;
  std::map<std::string, std::vector<std::string>> logged_;  ///< The stages of each target.
};

}  // namespace shardlens::cli
