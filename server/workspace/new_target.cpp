#include "server/workspace/new_target.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/workspace/files.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

std::string toml_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    const bool control = static_cast<unsigned char>(letter) < ' ' || letter == '\x7f';
    quoted += control ? fmt::format("\\u{:04X}", static_cast<int>(letter)) : std::string{letter};
  }
  return quoted + '"';
}

std::string unused_name(const Configuration& configuration, const fs::path& script) {
  const auto is_taken = [&](const std::string& name) {
    return std::ranges::any_of(configuration.targets, [&](const ConfiguredTarget& configured) {
      return configured.target.name == name;
    });
  };
  std::string name = script.stem().string();
  if (is_taken(name) && script.parent_path() != configuration.root) {
    name = fmt::format("{}-{}", script.parent_path().filename().string(), name);
  }
  const std::string stem = name;
  for (int number = 2; is_taken(name); ++number) name = fmt::format("{}-{}", stem, number);
  return name;
}

}  // namespace

Configuration append_target(const Configuration& configuration, const fs::path& script,
                            int world_size, const std::vector<std::string>& args) {
  const fs::path file =
      configuration.file.empty() ? configuration.root / "shardlens.toml" : configuration.file;
  // The file may have changed since it was loaded.
  std::string text = fs::exists(file) ? read_file(file) : "";
  const Configuration before = parse_configuration(text, file);
  const fs::path real_script = resolved(configuration.root / script);

  std::vector<std::string> lines = {
      file.filename() == "pyproject.toml" ? "[[tool.shardlens.target]]" : "[[target]]",
      "name = " + toml_string(unused_name(before, real_script)),
      "script = " + toml_string(real_script.lexically_relative(before.root).string()),
      fmt::format("world-size = {}", world_size),
  };
  if (!args.empty()) {
    std::vector<std::string> words(args.size());
    std::ranges::transform(args, words.begin(), toml_string);
    lines.push_back(fmt::format("args = [{}]", fmt::join(words, ", ")));
  }
  const std::string line_break = text.find("\r\n") == std::string::npos ? "\n" : "\r\n";
  if (!without_byte_order_mark(text).empty()) {
    if (!text.ends_with('\n')) text += line_break;
    if (!text.ends_with(line_break + line_break)) text += line_break;
  }
  text += fmt::format("{}{}", fmt::join(lines, line_break), line_break);

  Configuration after;
  try {
    after = parse_configuration(text, file);
  } catch (const SetupError& error) {
    throw SetupError(fmt::format("cannot add a target to {}: {}", file.string(), error.what()),
                     "add it by hand", {resolved(file).string(), {}});
  }
  write_file_atomically(file, text);
  return after;
}

}  // namespace shardlens
