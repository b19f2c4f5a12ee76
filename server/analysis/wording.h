#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "server/analysis/diagnostic.h"
#include "server/analysis/sources.h"
#include "server/trace/trace.h"

/// How rules put the things of a trace into the user's terms.
namespace shardlens {

/// What the user calls a value, in backticks: its variable, its parameter's name, or the expression
/// that made it. `otherwise` when it has no name.
std::string name_of(const Trace& trace, const Sources& sources, Id value,
                    std::string_view otherwise);
/// "`a`", "`a` and `b`", "`a`, `b` and 4 more". There must be a value.
std::string list_names(const Trace& trace, const Sources& sources, std::span<const Id> values);
/// "`x` is a DTensor f32[8, 4], S(0) on tp" or "`x` is a plain f32[8, 4]".
std::string describe(const Trace& trace, const Sources& sources, Id value,
                     std::string_view otherwise);
/// The expression that made a value; no file when that is not known.
Location origin_of(const Trace& trace, Id value);

/// "mm" for "aten.mm.default", "demo.cap" for "demo.cap.default".
std::string operator_name(const Call& call);
/// "1 rank", "2 ranks".
std::string count_of(std::int64_t count, std::string_view noun);
/// "12 µs", "3.4 ms", "1.2 s".
std::string spell_seconds(double seconds);
/// The first line of `text` that is not blank, shortened if it is very long.
std::string first_line(std::string_view text);

/// Adds a related location, unless it has no file or is already shown.
void relate(Diagnostic& diagnostic, Location location, std::string message);
/// Adds the calls that led to `frame` as related locations.
void relate_callers(Diagnostic& diagnostic, const Trace& trace, Id frame);

/// The number of characters to insert, delete or replace to turn one text into the other.
int edit_distance(std::string_view from, std::string_view to);

}  // namespace shardlens
