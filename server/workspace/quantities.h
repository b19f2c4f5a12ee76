#pragma once

#include <optional>
#include <string_view>

namespace shardlens {

// Each reads a number and its unit, with or without a space between, and gives nothing for any
// other text.

/// "80 GiB", "1.5TB". KB, MB, GB and TB are powers of 1000; KiB and so on, of 1024.
[[nodiscard]] std::optional<double> parse_bytes(std::string_view text);
/// Bytes a second, from "50 GB/s", or in bits from "400 Gb/s", "400 Gbit/s" and "400 Gbps".
[[nodiscard]] std::optional<double> parse_bandwidth(std::string_view text);
/// FLOP a second, from "989 TFLOP/s" or "989 TFLOPS".
[[nodiscard]] std::optional<double> parse_flops(std::string_view text);
/// Seconds, from "5 us", "2 ms", "90 s", "10 min" or "1 h".
[[nodiscard]] std::optional<double> parse_seconds(std::string_view text);

}  // namespace shardlens
