#pragma once

#include <string>
#include <string_view>

/// Names, paths and messages come from the user's code. These functions keep them text, wherever
/// they are written.
namespace shardlens::cli {

/// One line of valid UTF-8 that a terminal shows as it is: control characters, and those that
/// reorder text, are spelled out as in a Python string.
std::string printable(std::string_view text);
/// Like `printable`, but line feeds and tabs stay.
std::string printable_lines(std::string_view text);

/// For the text or a quoted attribute of an XML or HTML element.
std::string escape_markup(std::string_view text);
/// For one line, or one table cell, of GitHub's Markdown. What stands in backticks becomes code.
std::string escape_markdown(std::string_view text);
/// For the message of a GitHub Actions workflow command.
std::string escape_annotation(std::string_view text);
/// For a property of such a command.
std::string escape_annotation_property(std::string_view text);
/// For a cell of a CSV file. A spreadsheet shows it as text or as a plain number, never a formula.
std::string escape_csv(std::string_view text);
/// For the path of a URI.
std::string escape_uri_path(std::string_view path);

}  // namespace shardlens::cli
