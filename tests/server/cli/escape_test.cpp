#include "server/cli/output/escape.h"

#include <catch2/catch.hpp>

#include "server/cli/terminal.h"

namespace shardlens::cli {

TEST_CASE("A terminal gets no control character") {
  CHECK(printable("a\x1b[2J\a\r\n\tb") == R"(a\x1b[2J\x07\r\n\tb)");
  CHECK(printable("\u009b31m \u2028") == R"(\x9b31m \u2028)");
  CHECK(printable("caf\u00e9 \u6a21\U0001f600") == "caf\u00e9 \u6a21\U0001f600");
  CHECK(printable("bad \xff, cut \xe6\xa8") == "bad \ufffd, cut \ufffd");
  CHECK(printable_lines("a\n\tb\r") == "a\n\tb\\r");
}

TEST_CASE("Markup stays text") {
  CHECK(escape_markup("<a b=\"c\">&'\n\x01") == "&lt;a b=&quot;c&quot;&gt;&amp;&#39;&#10;\\x01");
}

TEST_CASE("Markdown stays text, and backticks make code") {
  CHECK(escape_markdown("<b>|[a](b)*c* _d_ all_gather\n") ==
        R"(&lt;b&gt;\|\[a\](b)\*c\* \_d\_ all_gather\\n)");
  CHECK(escape_markdown("`a|<b>` and `") == R"(<code>a\|&lt;b&gt;</code> and \`)");
  CHECK(escape_markdown("https://www.example.org") == R"(https\://www\.example.org)");
}

TEST_CASE("A workflow command cannot be ended or begun") {
  CHECK(escape_annotation("50%0A\r\n::error::x\x1b") == "50%250A%0D%0A::error::x\\x1b");
  CHECK(escape_annotation_property("a,line=1::b") == "a%2Cline=1%3A%3Ab");
}

TEST_CASE("A path becomes a URI's") {
  CHECK(escape_uri_path("a b/\u00e9#1%:.py") == "a%20b/%C3%A9%231%25%3A.py");
}

TEST_CASE("Columns line up under wide characters") {
  CHECK(display_width("\u00e9\u6a21") == 3);
  CHECK(align_columns({{"\u6a21", "1"}, {"abc", "20"}}, "<>") ==
        std::vector<std::string>{"\u6a21    1", "abc  20"});
}

}  // namespace shardlens::cli
