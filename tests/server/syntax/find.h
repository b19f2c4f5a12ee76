#pragma once

#include <string_view>

#include <catch2/catch.hpp>

#include "server/syntax/document.h"

namespace shardlens::syntax {

/// The range of `needle` inside the first occurrence of `context`, which defaults to itself.
inline TextRange find(const Document& document, std::string_view needle,
                      std::string_view context = {}) {
  if (context.empty()) context = needle;
  const std::size_t outer = document.text().find(context);
  INFO(context);
  REQUIRE(outer != std::string::npos);
  REQUIRE(context.find(needle) != std::string::npos);
  const std::size_t begin = outer + context.find(needle);
  return {document.point_at(begin), document.point_at(begin + needle.size())};
}

}  // namespace shardlens::syntax
