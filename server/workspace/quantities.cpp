#include "server/workspace/quantities.h"

#include <charconv>
#include <cmath>
#include <initializer_list>
#include <string>
#include <system_error>
#include <utility>

namespace shardlens {

namespace {

using Units = std::initializer_list<std::pair<std::string_view, double>>;

constexpr double kKibi = 1024;
const Units kNoPrefix = {{"", 1}};
const Units kPrefixes = {{"", 1},
                         {"k", 1e3},
                         {"K", 1e3},
                         {"M", 1e6},
                         {"G", 1e9},
                         {"T", 1e12},
                         {"Ki", kKibi},
                         {"Mi", kKibi * kKibi},
                         {"Gi", kKibi * kKibi * kKibi},
                         {"Ti", kKibi * kKibi * kKibi * kKibi}};

std::optional<double> parse(std::string_view text, Units prefixes, Units units) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || !std::isfinite(number) || number < 0) return std::nullopt;
  std::string_view rest = text.substr(end - text.data());
  while (rest.starts_with(' ')) rest.remove_prefix(1);
  for (const auto& [prefix, scale] : prefixes) {
    for (const auto& [unit, factor] : units) {
      if (rest.starts_with(prefix) && rest.substr(prefix.size()) == unit) {
        return number * scale * factor;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<double> parse_bytes(std::string_view text) {
  return parse(text, kPrefixes, {{"B", 1}});
}

std::optional<double> parse_bandwidth(std::string_view text) {
  return parse(text, kPrefixes, {{"B/s", 1}, {"b/s", 0.125}, {"bit/s", 0.125}, {"bps", 0.125}});
}

std::optional<double> parse_flops(std::string_view text) {
  return parse(text, {{"G", 1e9}, {"T", 1e12}, {"P", 1e15}}, {{"FLOP/s", 1}, {"FLOPS", 1}});
}

std::optional<double> parse_seconds(std::string_view text) {
  return parse(
      text, kNoPrefix,
      {{"ns", 1e-9}, {"us", 1e-6}, {"µs", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"min", 60}, {"h", 3600}});
}

}  // namespace shardlens
