#pragma once

#include <string>
#include <vector>

namespace shardlens::lsp {

/// A target that has been the current one.
struct Choice {
  std::string target;  ///< Its id.
  int rank = 0;
  std::string file;  ///< What the user was looking at when it became so.

  bool operator==(const Choice&) const = default;
};

/// The choices of all the user's servers, the latest first. None if they cannot be read.
std::vector<Choice> recall_choices();

/// Keeps a choice for the next server. Where that fails, it only lasts as long as this one.
void remember_choice(const Choice& choice);

}  // namespace shardlens::lsp
