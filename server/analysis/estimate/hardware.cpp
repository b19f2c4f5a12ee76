#include "server/analysis/estimate/hardware.h"

#include <utility>

namespace shardlens {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;

Hardware a100(std::string name, std::string device, std::int64_t memory, double bandwidth) {
  return {.name = std::move(name),
          .device = {std::move(device), memory, 80, 108},
          .clock = 1.41e9,
          .memory_bandwidth = bandwidth,
          .bf16 = 312e12,
          .fp8 = 312e12,
          .tf32 = 156e12,
          .fp32 = 19.5e12,
          .matmul_efficiency = 0.7,
          .link_bandwidth = 300e9,
          .network_bandwidth = 25e9,
          .switch_reduction = 0};
}

}  // namespace

const std::vector<Hardware>& built_in_hardware() {
  static const std::vector<Hardware> table = {
      a100("a100-40gb", "NVIDIA A100-SXM4-40GB", 40'320 * kMebibyte, 1555e9),
      a100("a100-80gb", "NVIDIA A100-SXM4-80GB", 81'050 * kMebibyte, 2039e9),
      {},
      // Its limit of 500 W lowers the clock, and most of all under matrix products.
      {.name = "h100-96gb",
       .device = {"NVIDIA H100", 97'280 * kMebibyte},
       .clock = 1.6e9,
       .memory_bandwidth = 2400e9,
       .matmul_efficiency = 0.59},
      {.name = "h200", .device = {"NVIDIA H200", 143'050 * kMebibyte}, .memory_bandwidth = 4800e9},
      {.name = "b200",
       .device = {"NVIDIA B200", 182'640 * kMebibyte, 100, 148},
       .clock = 1.85e9,
       .memory_bandwidth = 7700e9,
       .bf16 = 2250e12,
       .fp8 = 4500e12,
       .tf32 = 1125e12,
       .fp32 = 80e12,
       .matmul_efficiency = 0.66,
       .link_bandwidth = 900e9,
       .switch_reduction = 0.82},
  };
  return table;
}

}  // namespace shardlens
