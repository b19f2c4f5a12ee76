#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardlens {

/// What a script is told about its GPUs. A change needs a new run.
struct Device {
  std::string name = "NVIDIA H100 80GB HBM3";
  std::int64_t memory = std::int64_t{81'000} << 20;  ///< The bytes that torch sees.
  int capability = 90;                               ///< Ten times the major number, and the minor.
  int multiprocessors = 132;
  int per_host = 8;

  bool operator==(const Device&) const = default;
};

/// A kind of GPU, with its host and network; by default an H100 SXM. Peaks are dense FLOP a second,
/// and bandwidths are bytes a second, of one GPU and in one direction.
struct Hardware {
  std::string name = "h100";
  Device device;
  double clock = 1.755e9;  ///< Cycles a second under load.
  double memory_bandwidth = 3350e9;
  double bf16 = 989e12;  ///< Also for float16.
  double fp8 = 1979e12;
  double tf32 = 494.5e12;
  double fp32 = 67e12;
  double matmul_efficiency =
      0.72;                       ///< The share of a tensor-core peak that large products sustain.
  double link_bandwidth = 450e9;  ///< To the other GPUs of its host.
  double network_bandwidth = 50e9;  ///< To other hosts.
  /// The bus bandwidth of an all-reduce in the host's switch (NVLS), as a share of the link's; 0
  /// if the switch cannot reduce.
  double switch_reduction = 1.02;

  /// Of all multiprocessors together. Kernels that are bound by instructions scale with it.
  [[nodiscard]] double cycles() const { return device.multiprocessors * clock; }
  bool operator==(const Hardware&) const = default;
};

/// The GPUs that need no configuration. docs/estimates.md has the sources of their figures.
const std::vector<Hardware>& built_in_hardware();

}  // namespace shardlens
