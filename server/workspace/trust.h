#pragma once

#include <filesystem>

#include "server/workspace/folders.h"

namespace shardlens {

/// The folders whose code the user has allowed the server to run. It lives outside every project,
/// so that a cloned repository cannot trust itself, and is shared by all servers of the user.
class TrustStore {
 public:
  explicit TrustStore(const std::filesystem::path& state = state_folder());

  /// Whether `folder`, or a folder above it, was trusted.
  [[nodiscard]] bool is_trusted(const std::filesystem::path& folder) const;
  /// Remembers `folder`. Throws SetupError when that cannot be stored.
  void trust(const std::filesystem::path& folder) const;

 private:
  std::filesystem::path entries_;
};

}  // namespace shardlens
