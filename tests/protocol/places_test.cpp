#include <random>
#include <string>
#include <vector>

#include <catch2/catch.hpp>

#include "protocol/line_index.h"
#include "protocol/uri.h"

namespace shardlens {
namespace {

using enum PositionEncoding;

TEST_CASE("columns count in the client's units") {
  const LineIndex lines("é😀 = x\r\ny\rz\n");
  CHECK(lines.line_count() == 4);
  CHECK(lines.line(1) == "é😀 = x");
  CHECK(lines.position({1, 9}, kUtf8) == Position{0, 9});
  CHECK(lines.position({1, 9}, kUtf16) == Position{0, 6});
  CHECK(lines.position({1, 9}, kUtf32) == Position{0, 5});
  CHECK(lines.character_column({1, 9}) == 6);
}

TEST_CASE("places outside the text or inside a character are moved") {
  const LineIndex lines("a😀\r\nb");
  CHECK(lines.point({0, 2}, kUtf16) == Point{1, 1});
  CHECK(lines.point({0, 3}, kUtf8) == Point{1, 1});
  CHECK(lines.point({0, 99}, kUtf16) == Point{1, 5});
  CHECK(lines.point({99, 0}, kUtf16) == Point{2, 1});
  CHECK(lines.point_at(6) == Point{1, 5});
  CHECK(lines.position({0, 0}, kUtf16) == Position{0, 0});
}

TEST_CASE("a byte-order mark counts for the client but not for Python") {
  const LineIndex lines("\xEF\xBB\xBFx = 1");
  CHECK(lines.position({1, 0}, kUtf16) == Position{0, 1});
  CHECK(lines.point({0, 5}, kUtf16) == Point{1, 4});
  CHECK(lines.character_column({1, 0}) == 1);
}

TEST_CASE("every place of a random text converts both ways") {
  struct Character {
    std::string bytes;
    int utf16 = 0;  ///< 0 for a line break.
  };
  const std::vector<Character> alphabet = {{"a", 1},  {"é", 1}, {"中", 1}, {"😀", 2},
                                           {"\f", 1}, {"\n"},   {"\r\n"},  {"\r"}};
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 100; ++round) {
    struct Expected {
      std::size_t offset = 0;
      int line = 0, utf8 = 0, utf16 = 0, utf32 = 0;
    };
    std::string text;
    std::vector<Expected> places = {{}};
    for (int i = 0; i < 30; ++i) {
      const Character& next = alphabet[random() % alphabet.size()];
      if (text.ends_with('\r') && next.bytes == "\n") continue;
      text += next.bytes;
      const Expected last = places.back();
      places.push_back(next.utf16 == 0 ? Expected{text.size(), last.line + 1}
                                       : Expected{text.size(), last.line,
                                                  last.utf8 + static_cast<int>(next.bytes.size()),
                                                  last.utf16 + next.utf16, last.utf32 + 1});
    }
    const LineIndex lines(text);
    for (const Expected& place : places) {
      const Point point{place.line + 1, place.utf8};
      REQUIRE(lines.point_at(place.offset) == point);
      REQUIRE(lines.offset(point) == place.offset);
      for (const auto& [encoding, units] :
           {std::pair{kUtf8, place.utf8}, {kUtf16, place.utf16}, {kUtf32, place.utf32}}) {
        REQUIRE(lines.position(point, encoding) == Position{place.line, units});
        REQUIRE(lines.point({place.line, units}, encoding) == point);
      }
    }
  }
}

TEST_CASE("the spellings of a URI name one path") {
  for (const char* uri :
       {"file:///a%20b/%C3%A9+.py", "file:/a b/é+.py", "FILE://localhost/a%20b/%c3%a9%2B.py"}) {
    CHECK(path_of_uri(uri) == "/a b/é+.py");
  }
  CHECK(path_of_uri("file:///100%/%4") == "/100%/%4");
  CHECK(uri_of_path("/a b/é#?%.py") == "file:///a%20b/%C3%A9%23%3F%25.py");
  for (const char* uri :
       {"untitled:Untitled-1", "file://host/a", "file:///a%00b", "file:a", "file://", ""}) {
    CHECK_FALSE(path_of_uri(uri));
  }
}

}  // namespace
}  // namespace shardlens
