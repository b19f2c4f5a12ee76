#include "server/cli/output/escape.h"

#include <algorithm>
#include <cctype>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace shardlens::cli {
namespace {

/// With U+FFFD for bytes that are no UTF-8, as a file's name may hold.
std::string valid_utf8(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) {
    return std::string(text);
  }
  using nlohmann::json;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
}

bool is_unprintable(char32_t code) {
  const bool control = code < 0x20 || (code >= 0x7f && code <= 0x9f);
  const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  const bool banned_from_xml = code == 0xfffe || code == 0xffff;
  return control || reorders || banned_from_xml;
}

std::string spell_out(char32_t code) {
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code == '\t') return "\\t";
  const auto number = static_cast<unsigned>(code);
  return code < 0x100 ? fmt::format("\\x{:02x}", number) : fmt::format("\\u{:04x}", number);
}

std::string spell_out_unprintable(std::string_view raw, std::u32string_view kept) {
  const std::string text = valid_utf8(raw);
  std::string result;
  for (std::size_t at = 0; at < text.size();) {
    const auto lead = static_cast<unsigned char>(text[at]);
    const std::size_t length = lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    char32_t code = length == 1 ? lead : lead & (0x7fU >> length);
    for (std::size_t next = 1; next < length; ++next) code = code << 6 | (text[at + next] & 0x3f);
    if (is_unprintable(code) && kept.find(code) == std::u32string_view::npos) {
      result += spell_out(code);
    } else {
      result.append(text, at, length);
    }
    at += length;
  }
  return result;
}

template <class Predicate>
std::string percent_encode(std::string_view text, Predicate is_special) {
  std::string result;
  for (const unsigned char byte : text) {
    result += is_special(byte) ? fmt::format("%{:02X}", byte) : std::string(1, byte);
  }
  return result;
}

bool is_among(unsigned char byte, std::string_view characters) {
  return characters.find(static_cast<char>(byte)) != std::string_view::npos;
}

std::string escape_markdown_text(std::string_view text) {
  const auto in_word = [&](std::size_t at) {
    return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at]));
  };
  std::string result;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char character = text[at];
    const bool emphasis = character == '_' && !(in_word(at - 1) && in_word(at + 1));
    const bool link = text.substr(at).starts_with("://") || text.substr(0, at).ends_with("www");
    if (emphasis || is_among(character, "\\`*[]|~#$") || (link && is_among(character, ":."))) {
      result += '\\';
    }
    result += is_among(character, "<>&") ? escape_markup({&character, 1}) : std::string{character};
  }
  return result;
}

}  // namespace

std::string printable(std::string_view text) { return spell_out_unprintable(text, U""); }

std::string printable_lines(std::string_view text) { return spell_out_unprintable(text, U"\n\t"); }

std::string escape_markup(std::string_view text) {
  std::string result;
  for (const char character : printable_lines(text)) {
    switch (character) {
      case '&':
        result += "&amp;";
        break;
      case '<':
        result += "&lt;";
        break;
      case '>':
        result += "&gt;";
        break;
      case '"':
        result += "&quot;";
        break;
      case '\'':
        result += "&#39;";
        break;
      case '\n':
        result += "&#10;";
        break;
      default:
        result += character;
    }
  }
  return result;
}

std::string escape_markdown(std::string_view text) {
  const std::string line = printable(text);
  std::string_view rest = line;
  std::string result;
  while (true) {
    const std::size_t open = rest.find('`');
    const std::size_t close = open == std::string_view::npos ? open : rest.find('`', open + 1);
    if (close == std::string_view::npos) return result + escape_markdown_text(rest);
    result += fmt::format("{}<code>{}</code>", escape_markdown_text(rest.substr(0, open)),
                          escape_markdown_text(rest.substr(open + 1, close - open - 1)));
    rest.remove_prefix(close + 1);
  }
}

std::string escape_annotation(std::string_view text) {
  return percent_encode(spell_out_unprintable(text, U"\r\n\t"),
                        [](unsigned char byte) { return is_among(byte, "%\r\n"); });
}

std::string escape_annotation_property(std::string_view text) {
  return percent_encode(spell_out_unprintable(text, U"\r\n\t"),
                        [](unsigned char byte) { return is_among(byte, "%\r\n:,"); });
}

std::string escape_csv(std::string_view text) {
  const std::string line = printable(text);
  const bool is_number = line.find_first_not_of("0123456789.", 1) == std::string::npos &&
                         line.size() > 1 && line.front() == '-';
  const std::size_t start = line.find_first_not_of(' ');
  const bool is_formula = start != std::string::npos && line.find_first_of("=+-@") == start;
  std::string cell = is_formula && !is_number ? "'" : "";
  for (const char character : line) cell.append(character == '"' ? 2 : 1, character);
  return cell.find_first_of(",;\"") == std::string::npos ? cell : '"' + cell + '"';
}

std::string escape_uri_path(std::string_view path) {
  return percent_encode(path, [](unsigned char byte) {
    return byte >= 0x80 || !(std::isalnum(byte) || is_among(byte, "/-._~"));
  });
}

}  // namespace shardlens::cli
