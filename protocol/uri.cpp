#include "protocol/uri.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include <fmt/format.h>

namespace shardlens {
namespace {

bool equals_lower_case(std::string_view text, std::string_view lower) {
  return std::ranges::equal(text, lower, [](char left, char right) {
    return std::tolower(static_cast<unsigned char>(left)) == right;
  });
}

std::string unescape(std::string_view text) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const char* digits = text.data() + i + 1;
    if (text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      result += static_cast<char>(byte);
      i += 2;
    } else {
      result += text[i];
    }
  }
  return result;
}

}  // namespace

std::optional<std::string> path_of_uri(std::string_view uri, std::string_view scheme) {
  const std::size_t colon = uri.find(':');
  if (colon == std::string_view::npos || !equals_lower_case(uri.substr(0, colon), scheme)) {
    return std::nullopt;
  }
  uri.remove_prefix(colon + 1);
  if (uri.starts_with("//")) {
    const std::string_view host = uri.substr(2, uri.find('/', 2) - 2);
    if (!host.empty() && !equals_lower_case(host, "localhost")) return std::nullopt;
    uri.remove_prefix(2 + host.size());
  }
  std::string path = unescape(uri);
  if (!path.starts_with('/') || path.find('\0') != std::string::npos) return std::nullopt;
  return path;
}

std::string percent_encoded(std::string_view text) {
  std::string encoded;
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    if (std::isalnum(byte) != 0 || std::string_view("/-._~").find(character) != std::string::npos) {
      encoded += character;
    } else {
      encoded += fmt::format("%{:02X}", byte);
    }
  }
  return encoded;
}

std::string uri_of_path(std::string_view path, std::string_view scheme) {
  return fmt::format("{}://{}", scheme, percent_encoded(path));
}

}  // namespace shardlens
