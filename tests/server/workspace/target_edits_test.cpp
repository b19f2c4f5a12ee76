#include "server/workspace/target_edits.h"

#include <catch2/catch.hpp>

#include "server/workspace/files.h"
#include "tests/support/temporary_folder.h"

namespace shardlens::testing {
namespace {

constexpr std::string_view kFirst = "# Mine.\n[[target]]\nscript = 'é.py'  # Kept.\n";

struct Configured {
  TemporaryFolder folder;
  std::filesystem::path file = folder.path / "shardlens.toml";

  void write(const std::string& text) const {
    write_file_atomically(file, std::string(kFirst) + text);
  }
  [[nodiscard]] std::string rest() const {
    const std::string text = read_file(file);
    REQUIRE(text.starts_with(kFirst));
    return text.substr(kFirst.size());
  }
};

TEST_CASE_METHOD(Configured, "changing a target touches only its world size and arguments") {
  write(
      "\n[[target]]\nname = 'b'\nargs = [\n  'é',\n]  # Why.\nscript = 'b.py'\n[target.env]\nA = "
      "'1'");
  change_target(file, "b", 4, {"--x", "a \"b\""});
  CHECK(rest() ==
        "\n[[target]]\nname = 'b'\nargs = [\"--x\", \"a \\\"b\\\"\"]  # Why.\n"
        "script = 'b.py'\nworld-size = 4\n[target.env]\nA = '1'");
  write("[[target]]\r\nscript = 'b.py'");
  change_target(file, "b.py", 2, {});
  CHECK(rest() == "[[target]]\r\nscript = 'b.py'\r\nworld-size = 2\r\n");
}

TEST_CASE_METHOD(Configured, "removing a target takes its tables, and leaves what follows") {
  const std::string last = "\n# The rules.\n[rules]\ngraph-break = 'off'\n";
  write("\n[[target]]\nscript = 'b.py'\n\n[target.env]\nA = '1'\n" + last);
  remove_target(file, "b.py");
  CHECK(rest() == last);
  CHECK_THROWS_WITH(remove_target(file, "b.py"), Catch::Contains("has no target `b.py`"));
}

TEST_CASE_METHOD(Configured, "a form of TOML that an edit would damage is left alone") {
  const std::string text = "target = [{script = 'a.py'}, {script = 'b.py'}]\n";
  write_file_atomically(file, text);
  CHECK_THROWS_WITH(remove_target(file, "a.py"), Catch::Contains("cannot change `a.py`"));
  CHECK_THROWS_WITH(change_target(file, "a.py", 2, {}), Catch::Contains("cannot change `a.py`"));
  CHECK(read_file(file) == text);
}

}  // namespace
}  // namespace shardlens::testing
