#include "server/analysis/wording.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/trace/notation.h"

namespace shardlens {
namespace {

/// A value gets its name soon after it is made, or never.
constexpr std::ptrdiff_t kSightingsSearched = 400;
constexpr std::size_t kLongestLine = 240;
constexpr int kCallersShown = 2;

std::string variable_of(const Trace& trace, const Sources& sources, Id value) {
  const auto first =
      std::ranges::lower_bound(trace.sightings, trace.values[value].before, {}, &Sighting::before);
  const auto last = first + std::min(kSightingsSearched, trace.sightings.end() - first);
  std::string expression;
  for (auto sighting = first; sighting != last; ++sighting) {
    if (sighting->subject != Sighting::Subject::kValue || sighting->id != value) {
      continue;
    }
    const Location location = trace.location_of_range(sighting->range);
    const std::string code = sources.excerpt(location);
    if (code.empty()) {
      continue;
    }
    const std::string_view kind = sources.node(location).kind();
    if (kind == "identifier" || kind == "attribute") {
      return code + sighting->label;
    }
    if (expression.empty()) {
      expression = code + sighting->label;
    }
  }
  return expression;
}

const Role* named_role(const Trace& trace, Id value) {
  const auto role = std::ranges::find_if(trace.roles, [&](const Role& candidate) {
    return candidate.value == value && !candidate.name.empty() &&
           (candidate.kind == Role::Kind::kParameter || candidate.kind == Role::Kind::kBuffer ||
            candidate.kind == Role::Kind::kGradient);
  });
  return role == trace.roles.end() ? nullptr : &*role;
}

/// "model." for a member of a module that no other holds, if its name alone says too little.
std::string owner_prefix(const Trace& trace, const Sources& sources, const Role& role) {
  const bool numbered = role.name.front() >= '0' && role.name.front() <= '9';
  if (role.module == kNone || (trace.modules[role.module].parent != kNone && !numbered)) {
    return {};
  }
  Id root = role.module;
  while (trace.modules[root].parent != kNone) {
    root = trace.modules[root].parent;
  }
  for (const Sighting& sighting : trace.sightings) {
    if (sighting.subject == Sighting::Subject::kModule && sighting.id == root) {
      const syntax::Node node = sources.node(trace.location_of_range(sighting.range));
      if (node.kind() == "identifier" && node.text() != "self" && sighting.label.empty()) {
        return std::string(node.text()) + ".";
      }
    }
  }
  return {};
}

}  // namespace

std::string name_of(const Trace& trace, const Sources& sources, Id value,
                    std::string_view otherwise) {
  if (value == kNone) {
    return std::string(otherwise);
  }
  const Role* role = named_role(trace, value);
  std::string name;
  if (role == nullptr || role->module == kNone) {
    name = variable_of(trace, sources, value);
  }
  if (name.empty() && role != nullptr) {
    name = owner_prefix(trace, sources, *role) + role->name +
           (role->kind == Role::Kind::kGradient ? ".grad" : "");
  }
  return name.empty() ? std::string(otherwise) : fmt::format("`{}`", name);
}

std::string list_names(const Trace& trace, const Sources& sources, std::span<const Id> values) {
  const auto name = [&](std::size_t index) {
    return name_of(trace, sources, values[index], index == 0 ? "a tensor" : "another");
  };
  if (values.size() == 1) {
    return name(0);
  }
  return values.size() == 2
             ? fmt::format("{} and {}", name(0), name(1))
             : fmt::format("{}, {} and {} more", name(0), name(1), values.size() - 2);
}

std::string describe(const Trace& trace, const Sources& sources, Id value,
                     std::string_view otherwise) {
  const TensorType& type = trace.type_of(value);
  const std::string name = name_of(trace, sources, value, otherwise);
  if (!type.is_dtensor()) {
    return fmt::format("{} is a plain {}", name, spell_shape(type));
  }
  return fmt::format("{} is a DTensor {}, {}", name, spell_shape(type),
                     spell_placements_on_axes(trace, type));
}

Location origin_of(const Trace& trace, Id value) {
  Id producer = trace.values[value].producer;
  if (producer == kNone && trace.values[value].local != kNone) {
    producer = trace.values[trace.values[value].local].producer;
  }
  return producer == kNone ? Location{} : trace.location_of(trace.ops[producer]);
}

std::string operator_name(const Call& call) {
  std::string_view name = call.name;
  if (std::ranges::count(name, '.') >= 2) {
    name = name.substr(0, name.rfind('.'));
  }
  for (const std::string_view prefix : {"aten.", "dtensor."}) {
    if (name.starts_with(prefix)) {
      name.remove_prefix(prefix.size());
    }
  }
  return std::string(name);
}

std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string spell_seconds(double seconds) {
  if (seconds >= 1) {
    return fmt::format("{:.1f} s", seconds);
  }
  return seconds >= 1e-3 ? fmt::format("{:.1f} ms", seconds * 1e3)
                         : fmt::format("{:.0f} µs", seconds * 1e6);
}

std::string first_line(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  text = text.substr(0, text.find_first_of("\r\n"));
  if (text.size() <= kLongestLine) {
    return std::string(text);
  }
  std::size_t end = kLongestLine;
  while (end > 0 && (static_cast<unsigned char>(text[end]) & 0xC0U) == 0x80U) {
    --end;
  }
  return std::string(text.substr(0, end)) + "...";
}

void relate(Diagnostic& diagnostic, Location location, std::string message) {
  const bool shown =
      location == diagnostic.location ||
      std::ranges::count(diagnostic.related, location, &RelatedLocation::location) > 0;
  if (!location.file.empty() && !shown) {
    diagnostic.related.push_back({std::move(location), std::move(message)});
  }
}

void relate_callers(Diagnostic& diagnostic, const Trace& trace, Id frame) {
  for (int shown = 0; frame != kNone && shown < kCallersShown; ++shown) {
    const Frame& callee = trace.frames[frame];
    frame = callee.caller;
    // Comprehensions are frames, but no calls.
    if (!callee.function.ends_with("comp>") && !callee.function.ends_with("<genexpr>")) {
      relate(diagnostic, trace.location_of_frame(frame),
             fmt::format("`{}` is called from here", callee.function));
    }
  }
}

int edit_distance(std::string_view from, std::string_view to) {
  std::vector<int> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    int diagonal = row[0]++;
    for (std::size_t column = 1; column <= to.size(); ++column) {
      const int replaced = diagonal + (letter == to[column - 1] ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace shardlens
