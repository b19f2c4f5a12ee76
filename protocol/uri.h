#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardlens {

/// The absolute path in a URI of `scheme`, in any spelling: `file:///a%20b`, `file:/a b`,
/// `FILE://localhost/a%20b`. Nothing for another scheme, another host, or a path with a NUL.
std::optional<std::string> path_of_uri(std::string_view uri, std::string_view scheme = "file");

/// `text` with all but unreserved characters and slashes escaped.
std::string percent_encoded(std::string_view text);

/// The URI of an absolute path.
std::string uri_of_path(std::string_view path, std::string_view scheme = "file");

}  // namespace shardlens
