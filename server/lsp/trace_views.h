#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/features/changes.h"
#include "server/features/code_lenses.h"
#include "server/features/inlay_hints.h"
#include "server/features/overview.h"
#include "server/lsp/provenance.h"

namespace shardlens::lsp {

/// One rank's trace, prepared so that no request has to pass over it. Build it in the background.
struct TraceView {
  TraceView(std::shared_ptr<const Trace> source, std::uint64_t generation, const Settings& settings,
            const TraceView* earlier = nullptr);

  std::shared_ptr<const Trace> trace;
  ExpressionIndex index;
  Provenance provenance;
  std::map<std::string, std::vector<InlayHint>> hints;  ///< By file.
  Overview overview;
  /// These three are empty until the run has ended.
  std::vector<CollectiveSummary> collectives;
  std::map<std::string, std::vector<ModuleCost>> costs;  ///< By file.
  RunFigures figures;
};

/// The traces that answer requests: the newest, and older ones for places that it has not reached.
class TraceViews {
 public:
  void accept(std::shared_ptr<const TraceView> view);
  /// Forgets a run that has not ended.
  void drop_partial() { partial_.reset(); }

  [[nodiscard]] std::vector<std::shared_ptr<const TraceView>> newest_first() const;
  /// The one that tells most about the whole program; null before the first.
  [[nodiscard]] const TraceView* fullest() const;
  /// The newest whose run has ended; null before the first.
  [[nodiscard]] const TraceView* ended() const { return ended_.get(); }

 private:
  std::shared_ptr<const TraceView> partial_;
  std::shared_ptr<const TraceView> ended_;
  std::shared_ptr<const TraceView> finished_;
};

}  // namespace shardlens::lsp
