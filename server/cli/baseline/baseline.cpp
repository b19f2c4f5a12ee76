#include "server/cli/baseline/baseline.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "protocol/line_index.h"
#include "server/trace/notation.h"
#include "server/workspace/setup_error.h"

namespace shardlens::cli {
namespace {

using nlohmann::json;

constexpr int kBaselineVersion = 2;
constexpr const char* kVersionKey = "shardlens_baseline";
constexpr std::int64_t kMaxInt = std::numeric_limits<int>::max();
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 56;

std::string json_string(std::string_view text) {
  return json(text).dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string render_list(const std::vector<std::string>& entries, std::string_view indent) {
  if (entries.empty()) return "[]";
  return fmt::format("[\n{0}  {1}\n{0}]", indent,
                     fmt::join(entries, fmt::format(",\n{}  ", indent)));
}

std::string render_target(const Baseline::value_type& entry) {
  const auto& [name, target] = entry;
  std::vector<std::string> collectives;
  for (const auto& [key, count] : target.collectives) {
    collectives.push_back(fmt::format(
        R"({{"phase": "{}", "axis": {}, "group_size": {}, "kind": "{}", "file": {}, "code": {}, )"
        R"("module": {}, "bytes": {}, "count": {}}})",
        spell(key.phase), json_string(key.axis), key.group_size, spell(key.kind),
        json_string(key.site.file), json_string(key.site.code), json_string(key.module), key.bytes,
        count));
  }
  std::vector<std::string> breaks;
  for (const auto& [site, count] : target.graph_breaks) {
    breaks.push_back(fmt::format(R"({{"file": {}, "code": {}, "count": {}}})",
                                 json_string(site.file), json_string(site.code), count));
  }
  return fmt::format(R"({{
      "name": {},
      "world_size": {},
      "steps": {},{}
      "peak_memory": {},
      "collectives": {},
      "graph_breaks": {}
    }})",
                     json_string(name.first), name.second, target.steps,
                     target.of_first_iteration ? "\n      \"first_iteration\": true," : "",
                     target.peak_memory, render_list(collectives, "      "),
                     render_list(breaks, "      "));
}

/// Valid JSON that is no baseline.
struct Damage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

const json& field(const json& object, const char* key, json::value_t type, const char* expected) {
  if (!object.is_object() || !object.contains(key)) {
    throw Damage(fmt::format("`{}` is missing", key));
  }
  const json& value = object.at(key);
  if (value.type() != type) throw Damage(fmt::format("`{}` is not {}", key, expected));
  return value;
}

std::string text_of(const json& object, const char* key) {
  return field(object, key, json::value_t::string, "a string");
}

const json& list_of(const json& object, const char* key) {
  return field(object, key, json::value_t::array, "a list");
}

std::int64_t number_of(const json& object, const char* key, std::int64_t least, std::int64_t most) {
  const std::uint64_t number =
      field(object, key, json::value_t::number_unsigned, "a whole number from 0 up");
  if (std::cmp_less(number, least) || std::cmp_greater(number, most)) {
    throw Damage(fmt::format("`{}` cannot be {}", key, number));
  }
  return static_cast<std::int64_t>(number);
}

/// The value from the first of `Enum` up to `last` that is spelled like the field.
template <class Enum>
Enum choice_of(const json& object, const char* key, Enum last) {
  const std::string text = text_of(object, key);
  for (int value = 0; value <= static_cast<int>(last); ++value) {
    if (spell(static_cast<Enum>(value)) == text) return static_cast<Enum>(value);
  }
  throw Damage(fmt::format("`{}` cannot be \"{}\"", key, text));
}

template <class Map>
void add_once(Map& map, typename Map::key_type key, typename Map::mapped_type value,
              const char* what) {
  if (!map.emplace(std::move(key), std::move(value)).second) {
    throw Damage(fmt::format("{} is listed twice", what));
  }
}

Site read_site(const json& object) { return {text_of(object, "file"), text_of(object, "code")}; }

TargetBaseline read_target(const json& object) {
  TargetBaseline target{.steps = static_cast<int>(number_of(object, "steps", 1, kMaxInt)),
                        .peak_memory = number_of(object, "peak_memory", 0, kMaxBytes)};
  std::int64_t room = kMaxBytes;  // So that no sum of sizes can overflow.
  for (const json& entry : list_of(object, "collectives")) {
    const std::int64_t count = number_of(entry, "count", 1, kMaxInt);
    const std::int64_t bytes = number_of(entry, "bytes", 0, room / count);
    room -= count * bytes;
    add_once(target.collectives,
             {.phase = choice_of(entry, "phase", Phase::kOptimizer),
              .axis = text_of(entry, "axis"),
              .group_size = static_cast<int>(number_of(entry, "group_size", 1, kMaxInt)),
              .kind = choice_of(entry, "kind", CollectiveKind::kBarrier),
              .site = read_site(entry),
              .module = text_of(entry, "module"),
              .bytes = bytes},
             count, "a collective");
  }
  for (const json& entry : list_of(object, "graph_breaks")) {
    add_once(target.graph_breaks, read_site(entry), number_of(entry, "count", 1, kMaxInt),
             "a graph break");
  }
  return target;
}

Baseline read_baseline(const json& root, const std::filesystem::path& file) {
  const std::int64_t version = number_of(root, kVersionKey, 1, kMaxInt);
  if (version > kBaselineVersion) {
    throw SetupError(fmt::format("the baseline has version {}, and this shardlens reads version {}",
                                 version, kBaselineVersion),
                     "upgrade to the newer shardlens that wrote it; the file is left as it is",
                     {file.string()});
  }
  Baseline baseline;
  for (const json& target : list_of(root, "targets")) {
    const auto world_size = static_cast<int>(number_of(target, "world_size", 1, kMaxInt));
    TargetBaseline read = read_target(target);
    read.of_first_iteration =
        version == 1 ||
        (target.contains("first_iteration") &&
         field(target, "first_iteration", json::value_t::boolean, "true or false").get<bool>());
    add_once(baseline, {text_of(target, "name"), world_size}, std::move(read), "a target");
  }
  return baseline;
}

SetupError damaged(std::string_view cause, Location location) {
  return {fmt::format("the baseline is damaged: {}", cause),
          "restore it from version control, or delete it and pass --update-baseline; the file is "
          "left as it is",
          std::move(location)};
}

}  // namespace

std::string render_baseline(const Baseline& baseline) {
  std::vector<std::string> targets;
  for (const auto& entry : baseline) targets.push_back(render_target(entry));
  return fmt::format("{{\n  \"{}\": {},\n  \"targets\": {}\n}}\n", kVersionKey, kBaselineVersion,
                     render_list(targets, "  "));
}

Baseline parse_baseline(std::string_view text, const std::filesystem::path& file) {
  try {
    return read_baseline(json::parse(text), file);
  } catch (const json::parse_error& error) {
    const Point point = LineIndex(text).point_at(std::max<std::size_t>(error.byte, 1) - 1);
    throw damaged(error.byte > text.size() ? "it ends too early" : "it is not valid JSON",
                  {file.string(), {point, point}});
  } catch (const json::out_of_range&) {
    throw damaged("a number is too large", {file.string()});
  } catch (const Damage& damage) {
    throw damaged(damage.what(), {file.string()});
  }
}

}  // namespace shardlens::cli
