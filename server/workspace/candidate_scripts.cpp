#include "server/workspace/candidate_scripts.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <string>
#include <system_error>
#include <utility>

#include "server/workspace/files.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

constexpr std::uintmax_t kMaxScriptBytes = 1 << 20;
constexpr int kMaxEntries = 200'000;  // A data set under the root must not take minutes.
constexpr std::array<std::string_view, 10> kStarts = {
    "init_process_group(", "init_device_mesh(",        "DeviceMesh(",
    "init_distributed(",   "get_world_size(",          "parallelize_module(",
    "fully_shard(",        "DistributedDataParallel(", "DDP(",
    "Accelerator("};
constexpr std::array<std::string_view, 8> kSkippedFolders = {
    "__pycache__", "node_modules", "site-packages", "build", "dist", "test", "tests", "wandb"};

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

template <typename Test>
bool any_line(std::string_view text, Test test) {
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    if (test(line)) return true;
    text.remove_prefix(std::min(text.size(), line.size() + 1));
  }
  return false;
}

bool starts_training(std::string_view line) {
  line = line.substr(0, line.find('#'));
  return std::ranges::any_of(kStarts, [&](std::string_view call) { return contains(line, call); });
}

/// Whether running the file does something: a main guard, or a call outside any definition.
bool is_entry_point(std::string_view text) {
  return any_line(text, [](std::string_view line) {
    if (line.starts_with("if __name__")) return true;
    if (line.starts_with(' ') || line.starts_with('\t') || line.starts_with("def ")) return false;
    return starts_training(line) || line.starts_with("main(") || line.starts_with("train(");
  });
}

/// Takes a number, and the separators before it, from the start of `text`; 0 if there is none.
int take_number(std::string_view& text, std::string_view separators) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(separators)));
  int number = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  text.remove_prefix(end - text.data());
  return std::max(number, 0);
}

/// The size of `init_device_mesh("cuda", (2, 4))`; 0 unless its shape is written in numbers.
std::int64_t size_of_mesh(std::string_view text) {
  constexpr std::string_view kCall = "init_device_mesh(";
  const std::size_t call = text.find(kCall);
  if (call == std::string_view::npos) return 0;
  text.remove_prefix(call + kCall.size());
  const std::size_t shape = text.find_first_of("([)");
  if (shape == std::string_view::npos || text[shape] == ')') return 0;
  text.remove_prefix(shape + 1);
  std::int64_t size = 0;
  while (const int length = take_number(text, ", ")) {
    size = std::max<std::int64_t>(size, 1) * length;
    if (size > kMaxWorldSize) return 0;
  }
  return text.starts_with(')') || text.starts_with(']') ? size : 0;
}

int option_value(std::string_view text, std::string_view option) {
  const std::size_t found = text.find(option);
  if (found == std::string_view::npos) return 0;
  text.remove_prefix(found + option.size());
  return take_number(text, "= ");
}

/// The ranks of a `torchrun` command in a comment or docstring; 0 if there is none.
std::int64_t size_of_launch(std::string_view text) {
  const std::int64_t per_node =
      std::max(option_value(text, "--nproc_per_node"), option_value(text, "--nproc-per-node"));
  const std::int64_t size = per_node * std::max(1, option_value(text, "--nnodes"));
  return size > kMaxWorldSize ? 0 : size;
}

bool is_skipped_folder(const fs::path& folder) {
  const std::string name = folder.filename().string();
  std::error_code ignored;
  return name.starts_with('.') || std::ranges::count(kSkippedFolders, name) > 0 ||
         fs::exists(folder / "pyvenv.cfg", ignored) || fs::exists(folder / "conda-meta", ignored);
}

bool may_be_script(const fs::directory_entry& entry) {
  const std::string name = entry.path().filename().string();
  std::error_code ignored;
  return name.ends_with(".py") && !name.starts_with('.') && !name.starts_with("test_") &&
         !name.ends_with("_test.py") && name != "conftest.py" && name != "__init__.py" &&
         entry.file_size(ignored) <= kMaxScriptBytes;
}

}  // namespace

std::optional<CandidateScript> as_candidate_script(const fs::path& script, std::string_view text) {
  text = without_byte_order_mark(text);
  if (!any_line(text, starts_training) || !is_entry_point(text)) return std::nullopt;
  if (const auto size = size_of_mesh(text)) {
    return CandidateScript{script, static_cast<int>(size), "its mesh shape"};
  }
  if (const auto size = size_of_launch(text)) {
    return CandidateScript{script, static_cast<int>(size), "its torchrun command"};
  }
  return CandidateScript{script};
}

std::vector<CandidateScript> find_candidate_scripts(const fs::path& root) {
  std::vector<CandidateScript> found;
  // Breadth first, so that the limit cuts off deep folders.
  std::vector<fs::path> folders = {resolved(root)};
  int entries = 0;
  for (std::size_t next = 0; next < folders.size() && entries < kMaxEntries; ++next) {
    std::error_code error;
    std::error_code ignored;
    for (fs::directory_iterator entry(folders[next], error);
         !error && entry != fs::directory_iterator() && ++entries < kMaxEntries;
         entry.increment(error)) {
      if (entry->is_directory(ignored)) {
        if (!entry->is_symlink(ignored) && !is_skipped_folder(*entry)) folders.push_back(*entry);
      } else if (may_be_script(*entry)) {
        auto candidate = as_candidate_script(resolved(*entry), try_read_file(*entry).value_or(""));
        if (candidate) found.push_back(std::move(*candidate));
      }
    }
  }
  std::ranges::sort(found, {}, &CandidateScript::script);
  const auto duplicates = std::ranges::unique(found, {}, &CandidateScript::script);
  found.erase(duplicates.begin(), duplicates.end());
  return found;
}

}  // namespace shardlens
