#include "server/analysis/rule.h"

#include <cstdlib>
#include <fstream>
#include <sstream>

#include <catch2/catch.hpp>

namespace shardlens {
namespace {

TEST_CASE("docs/rules.md is what the rules' files say") {
  constexpr const char* kPage = "docs/rules.md";
  if (std::getenv("SHARDLENS_UPDATE_DOCS") != nullptr) {
    std::ofstream(kPage) << render_rule_reference();
  }
  std::ostringstream page;
  page << std::ifstream(kPage).rdbuf();
  INFO("run this test in the repository's root with SHARDLENS_UPDATE_DOCS=1");
  CHECK((page.str() == render_rule_reference()));
}

TEST_CASE("a rule is found by its name, or suggested for a near one") {
  for (const Rule* rule : all_rules()) {
    CHECK(find_rule(rule->name) == rule);
  }
  CHECK(find_rule("wrong-gradients") == nullptr);
  CHECK(nearest_rule("wrong-gradients") == "wrong-gradient");
  CHECK(nearest_rule("escape") == "partial-escape");
  CHECK(nearest_rule("something else").empty());
}

}  // namespace
}  // namespace shardlens
