#pragma once

#include <memory>
#include <set>
#include <vector>

#include "server/lsp/verdict.h"

namespace shardlens::lsp {

struct Finding {
  Diagnostic diagnostic;
  std::shared_ptr<const Provenance> provenance;
  bool carried = false;  ///< It is of an older capture than the newest verdict.
};

/// The diagnostics to show for a target while its captures come in stages.
///
/// A finding stays until the new capture has passed the stage that would find it again. After a
/// run that did not reach its end, those of the last one that did stay too.
class Findings {
 public:
  void accept(const Verdict& verdict);
  /// The newest first.
  [[nodiscard]] const std::vector<Finding>& shown() const { return shown_; }

 private:
  [[nodiscard]] bool is_awaited(const Diagnostic& diagnostic, const Verdict& verdict) const;

  std::vector<Finding> shown_;
  std::vector<Finding> of_finished_run_;
  std::set<int> expected_ranks_;
};

}  // namespace shardlens::lsp
