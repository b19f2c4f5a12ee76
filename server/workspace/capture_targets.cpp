#include "server/workspace/capture_targets.h"

#include <algorithm>
#include <memory>

#include "server/workspace/event_loop.h"
#include "server/workspace/folders.h"
#include "server/workspace/run_cache.h"
#include "server/workspace/staged_capture.h"
#include "server/workspace/worker.h"
#include "server/workspace/worker_pool.h"

namespace shardlens {

std::vector<Capture> capture_targets(std::span<const CaptureRequest> requests,
                                     const RunOptions& options,
                                     const std::function<void(const Progress&)>& on_progress) {
  EventLoop loop;
  RunCache cache(options);
  WorkerPool pool(loop, options);
  std::vector<std::unique_ptr<StagedCapture>> running;
  const auto stop_when_done = [&] {
    loop.post([&] {
      if (std::ranges::none_of(running, &StagedCapture::is_running)) loop.stop();
    });
  };
  for (const CaptureRequest& request : requests) {
    running.push_back(std::make_unique<StagedCapture>(
        pool, cache, request, request.sources.value_or(Buffers()), StagedCapture::Options{},
        StagedCapture::Events{stop_when_done, on_progress}));
    running.back()->proceed(request.stages);
  }
  stop_when_done();
  loop.run();

  std::vector<Capture> captures;
  for (const auto& finished : running) captures.push_back(finished->capture());
  return captures;
}

WorkerInfo probe_worker(const std::filesystem::path& python) {
  EventLoop loop;
  const Worker worker(loop, python, start_up_variables({}), cache_folder(), [&] { loop.stop(); });
  loop.run();
  if (const auto& failure = worker.failure()) throw SetupError(failure->message, failure->help);
  return *worker.info();
}

}  // namespace shardlens
