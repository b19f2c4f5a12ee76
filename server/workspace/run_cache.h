#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>

#include "server/workspace/launcher.h"

namespace shardlens {

/// The results of earlier runs, on disk. An entry is found by all that starts a run (the program,
/// the interpreter, the target), and holds only while every input of that run is
/// as it was. Several programs may share the folder. Nothing here fails: it misses.
class RunCache {
 public:
  static constexpr std::uintmax_t kMaxBytes = std::uintmax_t{1} << 30;

  /// Lists of libraries by checksum; null if not current. The runs of one capture share it.
  using Verdicts = std::map<std::uint64_t, std::shared_ptr<const Inputs>>;

  /// With an empty `cache`, it keeps nothing.
  explicit RunCache(const std::filesystem::path& cache, std::uintmax_t max_bytes = kMaxBytes);
  /// As `options` say.
  explicit RunCache(const RunOptions& options);

  [[nodiscard]] std::optional<RunResult> find(const RunSpec& spec, Verdicts& verdicts) const;
  /// Keeps a repeatable result, and drops the entries that were used longest ago to make room.
  void store(const RunSpec& spec, const RunResult& result);

 private:
  [[nodiscard]] std::filesystem::path folder_of(const RunSpec& spec) const;
  void trim();

  std::filesystem::path folder_;
  std::uintmax_t max_bytes_;
  std::optional<std::uintmax_t> bytes_;  ///< At the last count, and what was stored since.
};

}  // namespace shardlens
