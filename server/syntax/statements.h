#pragma once

#include <vector>

#include "server/syntax/document.h"

namespace shardlens::syntax {

/// A simple statement, a decorator, or the header of a compound statement or of one of its clauses.
struct Statement {
  Node node;        ///< For a header, with its body.
  TextRange range;  ///< For a header, up to its colon.
};

/// In the order of the text, without those that have errors.
std::vector<Statement> statements(const Document& document);

/// The statement that `node` is part of; one without a node when there is none.
Statement enclosing_statement(Node node);

}  // namespace shardlens::syntax
