#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/syntax/document.h"

/// What a quick fix has to know about the code that it changes.
namespace shardlens::syntax {

struct CallArgument {
  std::string keyword;  ///< Empty for a positional argument.
  bool splat = false;   ///< `*items` or `**options`.
  TextRange range;      ///< With the keyword or the stars.
  TextRange value;
};

struct CallSite {
  TextRange range;
  std::string callee;  ///< As written: "gain.to_local".
  TextRange callee_range;
  std::string name;  ///< The callee's last name, "to_local"; empty if it ends in none.
  TextRange name_range;
  std::optional<TextRange> receiver;  ///< What stands before that name's dot.
  std::vector<CallArgument> arguments;
  TextRange parentheses;        ///< From `(` to after `)`.
  bool bare_generator = false;  ///< `f(x for x in y)`: a further argument needs more parentheses.

  /// Null when it is not passed by that keyword.
  [[nodiscard]] const CallArgument* keyword(std::string_view keyword) const;
};

/// The call that ends where `range` ends and covers it, which is what a frame's range is even for
/// a method chain over several lines. None for anything else, and for a call with syntax errors.
std::optional<CallSite> call_at(const Document& document, const TextRange& range);

struct StringLiteral {
  TextRange range;    ///< With prefix and quotes.
  TextRange content;  ///< Between the quotes.
  std::string text;   ///< The content as written; escapes are left as they are.
  bool plain = true;  ///< `text` is its value: it has no escapes, is no f-string and no bytes.
  bool dictionary_key = false;
};

/// All string literals, in the order of the text.
std::vector<StringLiteral> string_literals(const Document& document);

/// One name that an import statement binds.
struct Import {
  std::string module;  ///< "torch.distributed.tensor"; a relative one starts with its dots.
  std::string name;    ///< Of `from module import name`, maybe "*"; empty for `import module`.
  std::string alias;   ///< After `as`; else empty.
  TextRange range;     ///< The name with its alias.
  TextRange statement;
  bool top_level = false;  ///< Not inside a function, class, `if` or `try`.
};

std::vector<Import> imports(const Document& document);

/// How this file can write `name` of `module` with its top-level imports: "Partial", "dt.Partial".
std::optional<std::string> imported_spelling(const Document& document, std::string_view module,
                                             std::string_view name);

/// The start of the line on which a new import belongs: after the imports that open the file, else
/// after its docstring and leading comments.
Point import_insertion_point(const Document& document);

}  // namespace shardlens::syntax
