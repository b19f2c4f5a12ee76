#include "server/workspace/target_edits.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <stdexcept>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include "protocol/line_index.h"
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

std::string toml_strings(const std::vector<std::string>& texts) {
  std::vector<std::string> words(texts.size());
  std::ranges::transform(texts, words.begin(), toml_string);
  return fmt::format("[{}]", fmt::join(words, ", "));
}

std::string line_break_of(const std::string& text) {
  return text.find("\r\n") == std::string::npos ? "\n" : "\r\n";
}

/// One target's table in the text of a configuration.
class TargetText {
 public:
  TargetText(std::string text, const fs::path& file, std::size_t index) : text_(std::move(text)) {
    const toml::table document = toml::parse(text_);
    const auto targets = file.filename() == "pyproject.toml"
                             ? document["tool"]["shardlens"]["target"]
                             : document["target"];
    const toml::table& table = *targets[index].as_table();
    const LineIndex lines(text_);
    const auto offset = [&](toml::source_position at) {
      return lines.offset(
          lines.point({static_cast<int>(at.line) - 1, static_cast<int>(at.column) - 1},
                      PositionEncoding::kUtf32));
    };
    begin_ = offset({table.source().begin.line, 1});
    keys_end_ = end_ = next_line(begin_);
    const std::function<void(const toml::table&)> extend = [&](const toml::table& inner) {
      for (const auto& [key, value] : inner) {
        end_ = std::max(end_, next_line(offset(value.source().end)));
        if (const toml::table* nested = value.as_table()) extend(*nested);
      }
    };
    extend(table);
    for (const auto& [key, value] : table) {
      if (value.is_table()) continue;
      values_[std::string(key.str())] = {offset(value.source().begin), offset(value.source().end)};
      keys_end_ = std::max(keys_end_, next_line(offset(value.source().end)));
    }
  }

  [[nodiscard]] std::string without_target() const {
    const std::string line_break = line_break_of(text_);
    std::string before = text_.substr(0, begin_);
    std::string after = text_.substr(end_);
    if (after.starts_with(line_break) &&
        (before.empty() || before.ends_with(line_break + line_break))) {
      after.erase(0, line_break.size());
    }
    if (after.empty() && before.ends_with(line_break + line_break)) {
      before.resize(before.size() - line_break.size());
    }
    return before + after;
  }

  [[nodiscard]] std::string with_value(const std::string& key, const std::string& value) const {
    if (const auto found = values_.find(key); found != values_.end()) {
      const auto [begin, end] = found->second;
      return std::string(text_).replace(begin, end - begin, value);
    }
    const std::string line_break = line_break_of(text_);
    return std::string(text_).insert(
        keys_end_, fmt::format("{}{} = {}{}", text_[keys_end_ - 1] == '\n' ? "" : line_break, key,
                               value, line_break));
  }

 private:
  [[nodiscard]] std::size_t next_line(std::size_t from) const {
    return std::min(text_.find('\n', from), text_.size() - 1) + 1;
  }

  std::string text_;
  std::size_t begin_ = 0;
  std::size_t keys_end_ = 0;  ///< After its own keys, and before any table within it.
  std::size_t end_ = 0;
  std::map<std::string, std::pair<std::size_t, std::size_t>> values_;
};

/// `edit` changes the text, and the targets into what that should mean. The file is written only if
/// it does: TOML has more forms, such as inline tables, than the edits know.
void edit_targets(
    const fs::path& file, const std::string& name,
    const std::function<void(std::string&, std::vector<ConfiguredTarget>&, std::size_t)>& edit) {
  std::string text = read_file(file);
  Configuration wanted = parse_configuration(text, file);
  const auto found = std::ranges::find(
      wanted.targets, name, [](const ConfiguredTarget& each) { return each.target.name; });
  if (found == wanted.targets.end()) {
    throw SetupError(fmt::format("{} has no target `{}`", file.string(), name), "");
  }
  const Location location = found->location;
  bool is_as_wanted = false;
  try {
    edit(text, wanted.targets, found - wanted.targets.begin());
    const Configuration after = parse_configuration(text, file);
    is_as_wanted = after.python == wanted.python && after.settings == wanted.settings &&
                   std::ranges::equal(after.targets, wanted.targets, [](auto& one, auto& other) {
                     return one.target == other.target && one.settings == other.settings;
                   });
  } catch (const std::runtime_error&) {
    is_as_wanted = false;
  }
  if (!is_as_wanted) {
    throw SetupError(fmt::format("cannot change `{}` as it is written in {}", name, file.string()),
                     "edit the file by hand", location);
  }
  write_file_atomically(file, text);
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
  if (!args.empty()) lines.push_back("args = " + toml_strings(args));
  const std::string line_break = line_break_of(text);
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

void change_target(const fs::path& file, const std::string& name, int world_size,
                   const std::vector<std::string>& args) {
  edit_targets(file, name, [&](std::string& text, auto& targets, std::size_t index) {
    Target& target = targets[index].target;
    if (std::exchange(target.world_size, world_size) != world_size) {
      text = TargetText(text, file, index).with_value("world-size", std::to_string(world_size));
    }
    if (std::exchange(target.args, args) != args) {
      text = TargetText(text, file, index).with_value("args", toml_strings(args));
    }
  });
}

void remove_target(const fs::path& file, const std::string& name) {
  edit_targets(file, name, [&](std::string& text, auto& targets, std::size_t index) {
    text = TargetText(text, file, index).without_target();
    targets.erase(targets.begin() + static_cast<std::ptrdiff_t>(index));
  });
}

}  // namespace shardlens
