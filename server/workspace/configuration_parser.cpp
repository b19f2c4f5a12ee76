#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <toml++/toml.h>

#include "protocol/line_index.h"
#include "server/analysis/rule.h"
#include "server/workspace/configuration.h"
#include "server/workspace/files.h"
#include "server/workspace/quantities.h"
#include "server/workspace/suggestion.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

constexpr double kMaxQuantity = 1e18;
constexpr int kLeastCapability = 50;
constexpr int kMostCapability = 299;
constexpr int kMostOfAPart = 1024;

struct ConfigurationText {
  std::string path;
  LineIndex lines;

  /// toml++ counts columns in characters, from 1.
  [[nodiscard]] Location locate(const toml::source_region& region) const {
    const auto point = [&](toml::source_position position) {
      return lines.point(
          {static_cast<int>(position.line) - 1, static_cast<int>(position.column) - 1},
          PositionEncoding::kUtf32);
    };
    return {path, {point(region.begin), std::max(point(region.begin), point(region.end))}};
  }
};

/// A key with its value, and the checks that turn the value into C++.
class Entry {
 public:
  Entry(const ConfigurationText& file, const toml::key& key, const toml::node& value)
      : file_(file), key_(key), value_(value) {}

  [[nodiscard]] std::string name() const { return std::string(key_.str()); }
  [[nodiscard]] const toml::node& value() const { return value_; }
  [[nodiscard]] Entry item(const toml::node& value) const { return {file_, key_, value}; }
  [[nodiscard]] Location location() const { return file_.locate(value_.source()); }

  [[noreturn]] void refuse_key(const std::string& message, std::string help) const {
    throw SetupError(message, std::move(help), file_.locate(key_.source()));
  }
  [[noreturn]] void refuse(std::string_view wanted, std::string_view example) const {
    throw SetupError(fmt::format("`{}` must be {}", name(), wanted),
                     fmt::format("for example: {} = {}", name(), example), location());
  }

  [[nodiscard]] std::string text(std::string_view example) const {
    const auto text = value_.value_exact<std::string>();
    if (!text || text->empty() || text->find('\0') != std::string::npos) {
      refuse("a string that is not empty", example);
    }
    return *text;
  }
  [[nodiscard]] int count(int most, std::string_view example) const {
    const auto number = value_.value_exact<std::int64_t>();
    if (!number || *number < 1 || *number > most) {
      refuse(fmt::format("a whole number from 1 to {}", most), example);
    }
    return static_cast<int>(*number);
  }
  [[nodiscard]] bool flag() const {
    if (!value_.is_boolean()) refuse("true or false, without quotes", "true");
    return *value_.value<bool>();
  }
  /// A string, or a whole number as the string that it would be on a command line.
  [[nodiscard]] std::string word(std::string_view wanted, std::string_view example) const {
    if (const auto number = value_.value_exact<std::int64_t>()) return std::to_string(*number);
    const auto text = value_.value_exact<std::string>();
    if (!text || text->find('\0') != std::string::npos) refuse(wanted, example);
    return *text;
  }
  [[nodiscard]] std::vector<std::string> words() const {
    constexpr std::string_view kWanted = "a list of strings, one for each argument";
    constexpr std::string_view kExample = R"(["--lr", "0.1"])";
    if (!value_.is_array()) refuse(kWanted, kExample);
    std::vector<std::string> words;
    for (const toml::node& node : *value_.as_array()) {
      words.push_back(item(node).word(kWanted, kExample));
    }
    return words;
  }
  [[nodiscard]] double quantity(std::optional<double> (*parse)(std::string_view),
                                std::string_view wanted, std::string_view example,
                                bool zero_allowed = false) const {
    const auto amount = parse(value_.value_exact<std::string>().value_or(""));
    if (!amount || *amount > kMaxQuantity || (*amount == 0 && !zero_allowed)) {
      refuse(wanted, example);
    }
    return *amount;
  }
  [[nodiscard]] std::int64_t bytes() const {
    const double amount = quantity(parse_bytes, "a size with its unit", R"("80 GiB")");
    return std::max<std::int64_t>(1, static_cast<std::int64_t>(amount));
  }
  /// The entries of a table, in the order of the file.
  [[nodiscard]] std::vector<Entry> entries(std::string_view example) const {
    if (!value_.is_table()) refuse("a table", example);
    std::map<toml::source_position, Entry> ordered;
    for (const auto& [key, value] : *value_.as_table()) {
      ordered.emplace(key.source().begin, Entry(file_, key, value));
    }
    std::vector<Entry> entries;
    for (const auto& [position, entry] : ordered) entries.push_back(entry);
    return entries;
  }

 private:
  const ConfigurationText& file_;
  const toml::key& key_;
  const toml::node& value_;
};

using Keys = std::map<std::string, std::function<void(const Entry&)>>;

void read_table(const Entry& table, const Keys& keys, std::string_view where) {
  for (const Entry& entry : table.entries("{ ... }")) {
    if (const auto known = keys.find(entry.name()); known != keys.end()) {
      known->second(entry);
      continue;
    }
    std::vector<std::string> names;
    for (const auto& [name, read] : keys) names.push_back(name);
    entry.refuse_key(fmt::format("unknown key `{}` {}", entry.name(), where),
                     suggest(entry.name(), names, "keys there"));
  }
}

void read_rules(const Entry& table, Settings& settings) {
  for (const Entry& entry : table.entries(R"({ graph-break = "error" })")) {
    if (find_rule(entry.name()) == nullptr) {
      std::vector<std::string> names;
      for (const Rule* rule : all_rules()) names.emplace_back(rule->name);
      entry.refuse_key(fmt::format("unknown rule `{}`", entry.name()),
                       suggest(entry.name(), names, "rules"));
    }
    const std::string level = entry.value().value_exact<std::string>().value_or("");
    std::optional<Severity> severity;
    for (const Severity known : {Severity::kError, Severity::kWarning, Severity::kNote}) {
      if (level == spell(known)) severity = known;
    }
    if (!severity && level != "off") {
      entry.refuse(R"("error", "warning", "note" or "off")", R"("off")");
    }
    settings.severities[entry.name()] = severity;
  }
}

void read_links(const Entry& table, Settings& settings) {
  for (const Entry& axis : table.entries(R"({ tp = { bandwidth = "450 GB/s" } })")) {
    Link& link = settings.links[axis.name()];
    const auto bandwidth = [&](const Entry& entry) {
      link.bandwidth = entry.quantity(parse_bandwidth, "a rate with its unit", R"("50 GB/s")");
    };
    const auto latency = [&](const Entry& entry) {
      link.latency = entry.quantity(parse_seconds, "a time with its unit", R"("10 us")", true);
    };
    read_table(axis, {{"bandwidth", bandwidth}, {"latency", latency}}, "in a link");
  }
}

int read_capability(const Entry& entry) {
  const std::string text = entry.value().value_exact<std::string>().value_or("");
  for (int capability = kLeastCapability; capability <= kMostCapability; ++capability) {
    if (text == fmt::format("{}.{}", capability / 10, capability % 10)) return capability;
  }
  entry.refuse("a compute capability from 5.0 up, in quotes", R"("8.9")");
}

Keys hardware_keys(Hardware& hardware) {
  // Below these, a unit's prefix was forgotten.
  constexpr double kLeastBandwidth = 1e6;
  constexpr double kLeastFlops = 1e9;
  const auto bandwidth = [](double& field, std::string_view example) {
    return [&field, example](const Entry& entry) {
      field = entry.quantity(parse_bandwidth, "a rate with its unit", example);
      if (field < kLeastBandwidth) entry.refuse("at least 1 MB/s", example);
    };
  };
  const auto peak = [](double& field) {
    return [&field](const Entry& entry) {
      field = entry.quantity(parse_flops, "a dense peak with its unit", R"("989 TFLOP/s")");
      if (field < kLeastFlops) entry.refuse("at least 1 GFLOP/s", R"("989 TFLOP/s")");
    };
  };
  const auto efficiency = [&](const Entry& entry) {
    hardware.matmul_efficiency = entry.value().value<double>().value_or(0);
    if (!(hardware.matmul_efficiency >= 0.01 && hardware.matmul_efficiency <= 1)) {
      entry.refuse("a number from 0.01 to 1", "0.7");
    }
  };
  Device& device = hardware.device;
  return {
      {"like", [](const Entry&) {}},
      {"device-name", [&](const Entry& entry) { device.name = entry.text(R"("NVIDIA L40S")"); }},
      {"memory", [&](const Entry& entry) { device.memory = entry.bytes(); }},
      {"capability", [&](const Entry& entry) { device.capability = read_capability(entry); }},
      {"multiprocessors",
       [&](const Entry& entry) { device.multiprocessors = entry.count(kMostOfAPart, "132"); }},
      {"gpus-per-host",
       [&](const Entry& entry) { device.per_host = entry.count(kMostOfAPart, "8"); }},
      {"memory-bandwidth", bandwidth(hardware.memory_bandwidth, R"("3350 GB/s")")},
      {"link-bandwidth", bandwidth(hardware.link_bandwidth, R"("450 GB/s")")},
      {"network-bandwidth", bandwidth(hardware.network_bandwidth, R"("400 Gb/s")")},
      {"bf16", peak(hardware.bf16)},
      {"fp8", peak(hardware.fp8)},
      {"tf32", peak(hardware.tf32)},
      {"fp32", peak(hardware.fp32)},
      {"matmul-efficiency", efficiency},
  };
}

const Hardware& read_gpu(const Entry& entry, const Configuration& configuration) {
  return find_hardware(configuration, entry.text(R"("h100")"), entry.location());
}

void read_hardware(const Entry& tables, Configuration& configuration) {
  for (const Entry& table : tables.entries(R"({ ours = { like = "h100" } })")) {
    if (std::ranges::count(configuration.hardware, table.name(), &Hardware::name) > 0) {
      table.refuse_key(fmt::format("there is a GPU called `{}` already", table.name()),
                       fmt::format(R"(give yours another name, and like = "{}")", table.name()));
    }
    const std::vector<Entry> entries = table.entries(R"({ like = "h100", memory = "94 GB" })");
    const auto like = std::ranges::find(entries, "like", &Entry::name);
    Hardware hardware = like == entries.end() ? Hardware{} : read_gpu(*like, configuration);
    hardware.name = table.name();
    read_table(table, hardware_keys(hardware), "in a hardware table");
    if (like == entries.end()) {
      table.refuse_key(fmt::format("the hardware `{}` has no `like`", table.name()),
                       R"(name the GPU whose figures fill in the rest: like = "h100")");
    }
    configuration.hardware.push_back(std::move(hardware));
  }
}

Keys settings_keys(Settings& settings, const Configuration& configuration) {
  return {
      {"gpu", [&](const Entry& entry) { settings.hardware = read_gpu(entry, configuration); }},
      {"rules", [&](const Entry& entry) { read_rules(entry, settings); }},
      {"links", [&](const Entry& entry) { read_links(entry, settings); }},
      {"memory-budget", [&](const Entry& entry) { settings.memory_budget = entry.bytes(); }},
  };
}

void read_environment(const Entry& table, Target& target) {
  for (const Entry& entry : table.entries(R"({ DATA = "tiny" })")) {
    if (entry.name().empty() || entry.name().find_first_of({"=\0", 2}) != std::string::npos) {
      entry.refuse_key(fmt::format("`{}` cannot name an environment variable", entry.name()),
                       R"(for example: env = { DATA = "tiny" })");
    }
    target.env[entry.name()] = entry.word("a string", R"("1")");
  }
}

void read_groups(const Entry& table, Target& target) {
  for (const Entry& entry : table.entries("{ tp = [0, 1], dp = [0, 2] }")) {
    const toml::array* list = entry.value().as_array();
    std::set<int> ranks;
    for (std::size_t index = 0; list != nullptr && index < list->size(); ++index) {
      const std::int64_t rank = (*list)[index].value_exact<std::int64_t>().value_or(-1);
      if (rank >= 0 && rank < kMaxWorldSize) ranks.insert(static_cast<int>(rank));
    }
    if (ranks.size() < 2 || ranks.size() != list->size()) {
      entry.refuse("the ranks of one such group: two or more, each once", "[0, 2]");
    }
    target.groups[entry.name()].assign(ranks.begin(), ranks.end());
  }
}

double read_timeout(const Entry& entry) {
  const auto text = entry.value().value_exact<std::string>();
  const auto seconds = text ? parse_seconds(*text) : entry.value().value<double>();
  if (!seconds || !(*seconds > 0 && *seconds <= kMaxTimeoutSeconds)) {
    entry.refuse("a number of seconds, above 0 and up to a week", "300");
  }
  return *seconds;
}

std::string read_launcher(const Entry& entry) {
  std::string name = entry.value().value_exact<std::string>().value_or("");
  if (std::ranges::find(kLaunchers, name) == kLaunchers.end()) {
    entry.refuse(R"("torchrun", "srun" or "mpirun")", R"("srun")");
  }
  return name;
}

Keys target_keys(Target& target, const fs::path& root) {
  const auto path = [&root](const Entry& entry, std::string_view example) {
    return resolved(root / expand_home(entry.text(example)));
  };
  const auto reference = [&target](const Entry& entry) {
    constexpr std::string_view kExample = R"("model:build_unsharded")";
    target.reference = entry.text(kExample);
    const std::size_t colon = target.reference.find(':');
    if (colon == 0 || colon >= target.reference.size() - 1) {
      entry.refuse("a module and a function, with `:` between them", kExample);
    }
  };
  return {
      {"name", [&](const Entry& entry) { target.name = entry.text(R"("tiny")"); }},
      {"script", [&, path](const Entry& entry) { target.script = path(entry, R"("train.py")"); }},
      {"module", [&](const Entry& entry) { target.module = entry.text(R"("pkg.train")"); }},
      {"args", [&](const Entry& entry) { target.args = entry.words(); }},
      {"world-size",
       [&](const Entry& entry) { target.world_size = entry.count(kMaxWorldSize, "8"); }},
      {"env", [&](const Entry& entry) { read_environment(entry, target); }},
      {"groups", [&](const Entry& entry) { read_groups(entry, target); }},
      {"launcher", [&](const Entry& entry) { target.launcher = read_launcher(entry); }},
      {"cwd", [&, path](const Entry& entry) { target.cwd = path(entry, R"("examples")"); }},
      {"steps", [&](const Entry& entry) { target.steps = entry.count(kMaxSteps, "2"); }},
      {"timeout", [&](const Entry& entry) { target.timeout = read_timeout(entry); }},
      {"memory-limit", [&](const Entry& entry) { target.memory_limit = entry.bytes(); }},
      {"allow-network", [&](const Entry& entry) { target.allow_network = entry.flag(); }},
      {"model", [&](const Entry& entry) { target.model = entry.text(R"("Decoder")"); }},
      {"reference", reference},
      {"validate-args", [&](const Entry& entry) { target.validate_args = entry.words(); }},
  };
}

void read_target(const Entry& table, Configuration& configuration) {
  const fs::path& root = configuration.root;
  ConfiguredTarget result{.settings = configuration.settings, .location = table.location()};
  Target& target = result.target;
  target.world_size = kDefaultWorldSize;
  target.cwd = root;
  Keys keys = target_keys(target, root);
  keys.merge(settings_keys(result.settings, configuration));
  keys["python"] = [](const Entry& entry) {
    entry.refuse_key("`python` belongs to the project, not to a target",
                     "move this line above the first [[target]]");
  };
  read_table(table, keys, "in a target");

  if (target.script.empty() == target.module.empty()) {
    throw SetupError(target.script.empty() ? "this target has neither `script` nor `module`"
                                           : "this target has both `script` and `module`",
                     R"(give it one: script = "train.py", or module = "pkg.train")",
                     result.location);
  }
  target.roots = {root};
  use_hardware(result, result.settings.hardware);
  if (target.name.empty()) {
    target.name =
        target.script.empty() ? target.module : target.script.lexically_relative(root).string();
  }
  for (const ConfiguredTarget& other : configuration.targets) {
    if (other.target.name != target.name) continue;
    throw SetupError(fmt::format("the target in line {} is also called `{}`",
                                 other.location.range.begin.line, target.name),
                     "give each target a `name` of its own", result.location);
  }
  configuration.targets.push_back(std::move(result));
}

void read_project(const Entry& table, Configuration& configuration, std::string_view header) {
  std::vector<Entry> targets;
  Keys keys = settings_keys(configuration.settings, configuration);
  keys["hardware"] = [](const Entry&) {};
  keys["python"] = [&](const Entry& entry) { configuration.python = entry.text(R"(".venv")"); };
  keys["target"] = [&](const Entry& entry) {
    const toml::array* list = entry.value().as_array();
    if (list == nullptr || !(list->empty() || list->is_array_of_tables())) {
      entry.refuse_key("`target` must be a list of tables",
                       fmt::format("start each target with {}, in double brackets", header));
    }
    for (const toml::node& node : *list) targets.push_back(entry.item(node));
  };
  Target unused;
  const Keys of_targets = target_keys(unused, configuration.root);
  for (const Entry& entry : table.entries("{ ... }")) {
    if (of_targets.contains(entry.name())) {
      entry.refuse_key(fmt::format("`{}` belongs to a target", entry.name()),
                       fmt::format("put a line {} above it", header));
    }
    // First, since `gpu` may stand above the table that it names.
    if (entry.name() == "hardware") read_hardware(entry, configuration);
    if (entry.name() == "tool") {
      entry.refuse_key("`tool.shardlens` belongs in pyproject.toml",
                       "leave it out here: write [[target]], [rules] and so on");
    }
  }
  read_table(table, keys, "in the configuration");
  // Last, since they start from the project's settings wherever those stand.
  for (const Entry& target : targets) read_target(target, configuration);
}

}  // namespace

Configuration parse_configuration(std::string_view text, const fs::path& file) {
  Configuration configuration{.file = file, .root = resolved(file.parent_path())};
  const ConfigurationText source{resolved(file).string(), LineIndex(without_byte_order_mark(text))};
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw SetupError("the configuration is saved as UTF-16", "save it as UTF-8",
                     {source.path, {{1, 0}, {1, 0}}});
  }
  toml::table document;
  try {
    document = toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw SetupError(fmt::format("the configuration is not valid TOML: {}", error.description()),
                     "mend this line; strings need quotes, and the file must be UTF-8",
                     source.locate(error.source()));
  }
  const toml::key name("shardlens");
  if (file.filename() != "pyproject.toml") {
    read_project({source, name, document}, configuration, "[[target]]");
  } else if (const toml::node* table = document["tool"]["shardlens"].node()) {
    read_project({source, name, *table}, configuration, "[[tool.shardlens.target]]");
  } else {
    configuration.file.clear();
  }
  return configuration;
}

}  // namespace shardlens
