#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "server/workspace/scheduler.h"

namespace shardlens::lsp {

/// What the server asks of the workspace. `Scheduler` gives the contract; tests script their own.
class CaptureService {
 public:
  using Factory = std::function<std::unique_ptr<CaptureService>(Scheduler::Callbacks)>;

  virtual ~CaptureService() = default;

  virtual void set_target(const std::string& key, const CaptureRequest& request) = 0;
  virtual void remove_target(const std::string& key) = 0;
  virtual void set_buffer(const std::string& path, std::string text, std::int64_t version) = 0;
  virtual void close_buffer(const std::string& path) = 0;
  virtual void file_changed(const std::string& path) = 0;
  virtual void recapture(const std::string& key) = 0;
  virtual void request_rank(const std::string& key, int rank) = 0;
  virtual void request_export(const std::string& key, const ExportStage& stage) = 0;
  virtual void request_validation(const std::string& key, const ValidateStage& stage) = 0;
  virtual void cancel(const std::string& key) = 0;
};

/// The one that runs Python.
std::unique_ptr<CaptureService> scheduled_captures(Scheduler::Callbacks callbacks);

}  // namespace shardlens::lsp
