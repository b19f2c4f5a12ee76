#include "server/syntax/document.h"

#include <filesystem>
#include <fstream>
#include <iterator>

#include "server/syntax/calls.h"
#include "server/syntax/expressions.h"
#include "server/syntax/fingerprint.h"
#include "tests/server/syntax/find.h"

namespace shardlens::syntax {
namespace {

using Texts = std::vector<std::string>;

TEST_CASE("points count lines as Python does and columns in bytes") {
  const Document document("é = 1\r\nb = 2\rc = 3\n");
  CHECK(document.line_count() == 4);
  CHECK(document.line(2) == "b = 2");
  CHECK(document.line(5).empty());
  CHECK(find(document, "1").begin == Point{1, 5});
  CHECK(document.slice({{3, 0}, {3, 99}}) == "c = 3");
  CHECK(document.slice({{3, 2}, {1, 0}}).empty());
  CHECK_FALSE(has_syntax_errors(document));
}

TEST_CASE("half-typed code has syntax errors") {
  const std::string text = GENERATE(
      "x = f(\n", "x =\nf(1)\n", "self.\nx = 1\n", "def f():\n", "if x:\ny = 1\n",
      "x = 1\n  y = 2\n", "if x:\n    y = 1\n  z = 2\n", "x = 'a\n", "x = 1 +\n2\n", " x\n");
  INFO(text);
  CHECK(has_syntax_errors(Document(text)));
}

TEST_CASE("unusual layout is no error") {
  const std::string text =
      GENERATE("", "# only\n", "x = 1 + \\\n  2\n", "if x: y = 1\nelse: y = 2\n", "a = 1; b = 2;\n",
               "if x:\n\ty = 1\n# note\n\tz = (1,\n2)\n", "@wrap\nasync def f(): ...\n",
               "x = 1  # a \\\ny\n", "try:\n  a\nexcept* E:\n  b\nfinally:\n  c\n",
               "match x:\n  case [a]:\n    pass\n", "s = '''a\n b:\n''' + t\n",
               "f = lambda: {1:\n 2}\n", "type A[T] = list[T]\n");
  INFO(text);
  CHECK_FALSE(has_syntax_errors(Document(text)));
}

TEST_CASE("the project's own Python has no syntax errors") {
  for (const auto& entry : std::filesystem::recursive_directory_iterator("tests/cases")) {
    if (entry.path().extension() != ".py") continue;
    std::ifstream file(entry.path());
    INFO(entry.path());
    CHECK_FALSE(has_syntax_errors(Document({std::istreambuf_iterator<char>(file), {}})));
  }
}

TEST_CASE("deep nesting does not overflow the stack") {
  const Document document("x = " + std::string(50000, '[') + std::string(50000, ']') + "\n");
  CHECK(fingerprint(document) != fingerprint(Document("x = []\n")));
  CHECK(bindings(document).size() == 1);
}

TEST_CASE("a point means an expression") {
  const Document document("y = self.norm(x, eps=(a + b))[0] * 2  # c\nz += y\n");
  const auto meant = [&](std::string_view needle, std::string_view context = {}) {
    Texts texts;
    for (const Node& node : expressions_at(document, find(document, needle, context).begin)) {
      texts.emplace_back(node.text());
    }
    return texts;
  };
  CHECK(meant("self") == Texts{"self"});
  CHECK(meant("norm") == Texts{"self.norm", "self.norm(x, eps=(a + b))"});
  CHECK(meant("(x") == Texts{"self.norm(x, eps=(a + b))"});
  CHECK(meant("eps") == Texts{"a + b"});
  CHECK(meant("(a") == Texts{"a + b"});
  CHECK(meant("[") == Texts{"self.norm(x, eps=(a + b))[0]"});
  CHECK(meant("*") == Texts{"self.norm(x, eps=(a + b))[0] * 2"});
  CHECK(meant("z") == Texts{"z", "z += y"});
  for (const char* nothing : {"=", " ", ",", "2", "# c"}) CHECK(meant(nothing).empty());
}

TEST_CASE("bindings are targets and parameters") {
  const Document document(
      "def f(self, a: T, b=c, /, *rest: U, d: V = e, **more):\n"
      "    g, (h, *i) = self.j = k[0] = l\n"
      "    m: W = (n := o)\n"
      "    declared: int\n"
      "    for p in [q for q in r]:\n"
      "        with s as t: t += u\n");
  Texts names;
  for (const Binding& binding : bindings(document)) {
    names.emplace_back(document.slice({binding.range.begin, binding.annotation_end}));
  }
  CHECK(names == Texts{"self", "a: T", "b", "rest: U", "d: V", "more", "g", "h", "i", "self.j",
                       "k[0]", "m: W", "n", "p", "q", "t", "t"});
  CHECK(bindings(document).front().kind == Binding::Kind::kParameter);
  CHECK(bindings(document).back().kind == Binding::Kind::kAugmented);
}

TEST_CASE("comments and statements") {
  const Document document("  # alone\r\nif f(a,  # after\r\n     '# no'):\r\n  b = 1\r\n");
  const auto found = comments(document);
  REQUIRE(found.size() == 2);
  CHECK((found[0].alone && found[0].text == "# alone"));
  CHECK((!found[1].alone && found[1].range == find(document, "# after")));
  CHECK(statement_at(document, found[1].range.begin) == TextRange{{2, 0}, {3, 13}});
  CHECK(statement_at(document, find(document, "1").begin) == find(document, "b = 1"));
  CHECK(statement_at(document, found[0].range.begin) == TextRange{});
}

TEST_CASE("a call is taken apart") {
  const Document document("y = (gain\n  .to_local(a, *b, k=[c],))\nsum(v for v in y)\n");
  const auto call = call_at(document, find(document, "to_local(a, *b, k=[c],)"));
  REQUIRE(call);
  CHECK(call->name == "to_local");
  CHECK(call->receiver == find(document, "gain"));
  REQUIRE(call->arguments.size() == 3);
  CHECK(call->arguments[1].splat);
  CHECK(call->keyword("k")->value == find(document, "[c]"));
  CHECK(call->keyword("other") == nullptr);
  CHECK(call_at(document, find(document, "sum(v for v in y)"))->bare_generator);
  CHECK_FALSE(call_at(document, find(document, "gain")));
}

TEST_CASE("string literals") {
  const auto found = string_literals(Document("p = {'a.*': f'{b}', r'\\d': '\\n', '': 0}\n"));
  REQUIRE(found.size() == 5);
  CHECK((found[0].text == "a.*" && found[0].plain && found[0].dictionary_key));
  CHECK((!found[1].plain && !found[1].dictionary_key));
  CHECK((found[2].plain && !found[3].plain && found[4].text.empty()));
}

TEST_CASE("imports say how a name can be written") {
  const auto spelling = [](const char* text) {
    return imported_spelling(Document(text), "a.b", "C").value_or("none");
  };
  CHECK(spelling("from a.b import (B,\n C)\n") == "C");
  CHECK(spelling("from a.b import C as D\n") == "D");
  CHECK(spelling("import x, a.b\n") == "a.b.C");
  CHECK(spelling("import a.b as m\n") == "m.C");
  CHECK(spelling("from a import b\n") == "b.C");
  CHECK(spelling("def f():\n  from a.b import C\n") == "none");

  const auto line = [](const char* text) { return import_insertion_point(Document(text)).line; };
  CHECK(line("#!python\n'''Doc\n'''\nx = 1\n") == 4);
  CHECK(line("#!python\n\n# about x\nx = 1\n") == 2);
  CHECK(line("import a\nfrom b import (\n c)\nx = 1\nimport d\n") == 4);
}

TEST_CASE("the fingerprint ignores comments and layout, and nothing else") {
  const auto of = [](const char* text) { return fingerprint(Document(text)); };
  const auto original = of("if a:\n    b = f(c, 'd e')\n    g()\n");
  CHECK(of("# x\nif a :  # y\n\n\tb=f(\n  c,  # z\n 'd e')\r\n\tg \\\n()") == original);
  CHECK(of("if a:\n    b = f(c, 'd e')\ng()\n") != original);
  CHECK(of("if a:\n    b = f(c, 'd  e')\n    g()\n") != original);
  CHECK(of("if a:\n    b = f(c, 'd e')\n     g()\n") != original);
  CHECK(of("if a:\n    b =\n    f(c, 'd e')\n    g()\n") != original);
  CHECK(of("s = '''a\r\nb'''\r\n") == of("s = '''a\nb'''\n"));
  CHECK(of("a  # shardlens: ignore\nb\n") != of("a\nb\n"));
  CHECK(of("a  # shardlens: ignore\nb\n") != of("a\n# shardlens: ignore\nb\n"));
  CHECK(of("# nothing\n") == of(""));
}

}  // namespace
}  // namespace shardlens::syntax
