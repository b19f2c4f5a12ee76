#pragma once

#include <string_view>

namespace shardlens {

/// A file compiled into the program by `shardlens_embed` (.cmake/layers.cmake).
struct EmbeddedFile {
  std::string_view path;  ///< Relative to the embedded folder, with `/`.
  std::string_view text;
};

}  // namespace shardlens
