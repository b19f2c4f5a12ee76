#include "server/syntax/range_map.h"

#include <random>

#include "tests/server/syntax/find.h"

namespace shardlens::syntax {
namespace {

const std::string kOld = R"(import torch

def first(x):
    """Doc."""
    normed = norm(x, 'mean')  # why
    x = x + attention(
        normed,
        mask,
    )
    return x

def second(y):
    """Other."""
    x = scale(y)
    return x
)";

std::string edited(std::string text, std::string_view from, std::string_view to) {
  REQUIRE(text.find(from) != std::string::npos);
  return text.replace(text.find(from), from.size(), to);
}

/// "LINE: text" of what became of `needle`, with " (stale)"; "gone" if nothing.
std::string follow(const std::string& text, std::string_view needle,
                   std::string_view context = {}) {
  const Document before(kOld);
  const Document after(text);
  const auto mapped = RangeMap(before, after).to_new(find(before, needle, context));
  if (!mapped) return "gone";
  return std::to_string(mapped->range.begin.line) + ": " + std::string(after.slice(mapped->range)) +
         (mapped->stale ? " (stale)" : "");
}

TEST_CASE("ranges follow inserted and deleted lines") {
  CHECK(follow(kOld, "scale(y)") == "14: scale(y)");
  CHECK(follow("\n# new\n" + kOld, "scale(y)") == "16: scale(y)");
  CHECK(follow(edited(kOld, "    x = scale", "    x = other(y)\n    x = scale"), "x",
               "x = scale") == "15: x");
  CHECK(follow(edited(kOld, "    x = scale(y)\n", ""), "scale(y)") == "gone");
  CHECK(follow("", "scale(y)") == "gone");
}

TEST_CASE("an edit makes its whole statement stale, and no other") {
  const std::string text = edited(kOld, "norm(x, 'mean')", "rms(x, 'mean') * 2");
  CHECK(follow(text, "normed") == "5: normed (stale)");
  CHECK(follow(text, "norm(x, 'mean')") == "5: rms(x, 'mean') (stale)");
  CHECK(follow(text, "normed", "normed,") == "7: normed");
  CHECK(follow(edited(kOld, "mask", "other"), "x", "x = x +") == "6: x (stale)");
  CHECK(follow(edited(kOld, "scale(y)", "other(z)"), "scale(y)") == "gone");
  CHECK(follow(edited(kOld, "'mean'", "' mean'"), "normed") == "5: normed (stale)");
  CHECK(follow(edited(kOld, "scale(y)", "scale((y,))"), "y", "y)\n    r") == "14: y (stale)");
}

TEST_CASE("reformatting changes nothing") {
  std::string text =
      edited(kOld, "attention(\n        normed,\n        mask,\n    )", "attention(normed, mask)");
  text =
      edited(text, "norm(x, 'mean')  # why", "(\n  norm(\n   x,  # new\n   \"mean\",\n  )\n    )");
  CHECK(follow(text, "normed") == "5: normed");
  CHECK(follow(text, "'mean'") == "8: \"mean\"");
  CHECK(follow(text, "attention(\n        normed,\n        mask,\n    )") ==
        "11: attention(normed, mask)");
}

TEST_CASE("ranges follow a moved function, also when it is edited") {
  const std::size_t split = kOld.find("def second");
  const std::string text = kOld.substr(split) + kOld.substr(0, split);
  CHECK(follow(text, "scale(y)") == "3: scale(y)");
  CHECK(follow(text, "mask") == "12: mask");
  CHECK(follow(text, "return x", "(y)\n    return x") == "4: return x");
  CHECK(follow(text, "return x") == "14: return x");
  CHECK(follow(edited(text, "scale(y)", "scale(y, 2)"), "scale(y)") == "3: scale(y, 2) (stale)");
}

TEST_CASE("half-typed code leaves the other lines as they were") {
  const std::string typed = GENERATE("z = f(", "z = [a, {", "self.", "z =", "if z", "'''", "\"\"\"",
                                     "z = 'a", "def", "$");
  INFO(typed);
  const std::string text = edited(kOld, "    x = x +", "    " + typed + "\n    x = x +");
  CHECK(follow(text, "normed") == "5: normed");
  CHECK(follow(text, "x", "x = x +") == "7: x");
  CHECK(follow(text, "mask") == "9: mask");
  CHECK(follow(text, "scale(y)") == "15: scale(y)");
}

TEST_CASE("points, comments and insertion places are carried") {
  const Document before(kOld);
  const Document after("# top\n" + edited(kOld, "normed = norm", "normed=norm"));
  const RangeMap map(before, after);
  CHECK(map.to_old(find(after, "cale").begin) == find(before, "cale").begin);
  CHECK_FALSE(map.to_old(find(after, "top").begin));
  CHECK(map.to_old(find(after, "norm(x"))->range == find(before, "norm(x"));
  CHECK(map.to_new(find(before, "  # why"))->range == find(after, "  # why"));
  CHECK(map.to_new(TextRange{})->range == TextRange{});

  const auto place = [&](Point point) { return map.to_new(TextRange{point, point})->range.begin; };
  CHECK(place(find(before, "'mean'").end) == find(after, "'mean'").end);
  CHECK(place({2, 0}) == Point{3, 0});
  CHECK(place({5, 0}) == Point{6, 0});
  CHECK(place({16, 0}) == Point{17, 0});
}

TEST_CASE("after any edits, a word is carried to the same word and back") {
  std::mt19937 random(1);
  const Document before(kOld);
  for (int round = 0; round < 200; ++round) {
    std::string text = kOld;
    for (int edit = 0; edit < 3; ++edit) {
      const std::string piece = kOld.substr(random() % kOld.size(), random() % 20);
      text.replace(random() % text.size(), random() % 20, piece);
    }
    const Document after(text);
    const RangeMap map(before, after);
    for (const char* word : {"normed", "attention", "scale", "torch"}) {
      const auto mapped = map.to_new(find(before, word));
      if (!mapped) continue;
      INFO(text);
      REQUIRE(after.slice(mapped->range) == word);
      REQUIRE(map.to_old(mapped->range)->range == find(before, word));
    }
  }
}

}  // namespace
}  // namespace shardlens::syntax
