#include "server/lsp/editor_wording.h"

#include <array>
#include <cstddef>
#include <string_view>

namespace shardlens::lsp {
namespace {

/// The text from `first` to the end of `last`.
struct Rewording {
  std::string_view first;
  std::string_view last;
  std::string_view replacement;
};

constexpr std::array kRewordings = {
    Rewording{", as in `--world-size", " or the target's",
              ": edit the target, or in the configuration its"},
    Rewording{"pass `--world-size", ", or", "edit the target, or in the configuration"},
    Rewording{"with --python", " or", "in the editor's settings or with"},
    Rewording{"lower `--world-size", "`,", "lower the target's `world-size`,"},
};

}  // namespace

std::string help_in_editor(std::string help) {
  for (const auto& [first, last, replacement] : kRewordings) {
    const std::size_t begin = help.find(first);
    const std::size_t end = help.find(last, begin);
    if (end != std::string::npos) help.replace(begin, end + last.size() - begin, replacement);
  }
  return help;
}

}  // namespace shardlens::lsp
