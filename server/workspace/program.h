#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "protocol/embedded_file.h"

namespace shardlens {

/// The running program's file; empty when the system does not tell.
[[nodiscard]] std::filesystem::path program_path();

/// Differs between any two builds of the program.
[[nodiscard]] const std::string& program_identity();

/// The worker's source, with paths relative to capture/. The build generates this function.
std::span<const EmbeddedFile> worker_files();

/// Writes `files` under `cache`, unless they are there and intact, and returns their folder. Each
/// version has its own, so programs may do this at the same time. Throws SetupError.
[[nodiscard]] std::filesystem::path unpack_worker(const std::filesystem::path& cache,
                                                  std::span<const EmbeddedFile> files);

}  // namespace shardlens
