#include "server/lsp/capture_service.h"

#include <utility>

namespace shardlens::lsp {
namespace {

class ScheduledCaptures : public CaptureService {
 public:
  explicit ScheduledCaptures(Scheduler::Callbacks callbacks) : scheduler_(std::move(callbacks)) {}

  void set_target(const std::string& key, const CaptureRequest& request) override {
    scheduler_.set_target(key, request);
  }
  void remove_target(const std::string& key) override { scheduler_.remove_target(key); }
  void set_buffer(const std::string& path, std::string text, std::int64_t version) override {
    scheduler_.set_buffer(path, std::move(text), version);
  }
  void close_buffer(const std::string& path) override { scheduler_.close_buffer(path); }
  void file_changed(const std::string& path) override { scheduler_.file_changed(path); }
  void recapture(const std::string& key) override { scheduler_.recapture(key); }
  void request_rank(const std::string& key, int rank) override {
    scheduler_.request_rank(key, rank);
  }
  void request_export(const std::string& key, const ExportStage& stage) override {
    scheduler_.request_export(key, stage);
  }
  void request_validation(const std::string& key, const ValidateStage& stage) override {
    scheduler_.request_validation(key, stage);
  }
  void cancel(const std::string& key) override { scheduler_.cancel(key); }

 private:
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<CaptureService> scheduled_captures(Scheduler::Callbacks callbacks) {
  return std::make_unique<ScheduledCaptures>(std::move(callbacks));
}

}  // namespace shardlens::lsp
