#include "server/lsp/trace_views.h"

#include <utility>

#include "server/features/rank_costs.h"
#include "server/syntax/fingerprint.h"

namespace shardlens::lsp {

TraceView::TraceView(std::shared_ptr<const Trace> source, std::uint64_t generation,
                     const Settings& settings, const TraceView* earlier)
    : trace(std::move(source)),
      index(trace, earlier != nullptr ? &earlier->index : nullptr),
      provenance{.generation = generation},
      overview(overview_of(index)) {
  for (const SourceFile& source_file : trace->files) {
    const ExpressionIndex::File* file = index.file(source_file.path);
    if (file == nullptr) continue;
    const RanFile* known =
        earlier != nullptr ? earlier->provenance.file(source_file.path) : nullptr;
    const bool is_same = known != nullptr && known->document.text() == source_file.text;
    provenance.files.emplace(
        source_file.path,
        is_same ? *known : RanFile{file->document, syntax::fingerprint(file->document)});
    if (!file->expressions.empty()) hints[source_file.path] = inlay_hints(index, source_file.path);
  }
  if (trace->ending == Trace::Ending::kNotYet) return;
  Analysis analysis = measure_rank(*trace, settings);
  for (const SourceFile& file : trace->files) {
    costs[file.path] = module_costs(*trace, analysis, settings, file.path);
  }
  figures = figures_of(*trace, analysis);
  collectives = std::move(analysis.collectives);
}

void TraceViews::accept(std::shared_ptr<const TraceView> view) {
  if (view->trace->ending == Trace::Ending::kNotYet) {
    partial_ = std::move(view);
    return;
  }
  partial_.reset();
  if (view->trace->ending == Trace::Ending::kFinished) finished_ = view;
  ended_ = std::move(view);
}

std::vector<std::shared_ptr<const TraceView>> TraceViews::newest_first() const {
  std::vector<std::shared_ptr<const TraceView>> views;
  for (const auto& view : {partial_, ended_, finished_}) {
    if (view && (views.empty() || views.back() != view)) views.push_back(view);
  }
  return views;
}

const TraceView* TraceViews::fullest() const {
  if (finished_) return finished_.get();
  return ended_ ? ended_.get() : partial_.get();
}

}  // namespace shardlens::lsp
