#pragma once

#include <string>
#include <string_view>

#include "server/trace/trace.h"
#include "server/workspace/inputs.h"

namespace shardlens {

// Traces and inputs as bytes that load at the speed of a copy. They hold this build's memory layout
// and their ids are not checked again: decode only what this same build encoded, under a checksum.
// Decoding bytes that end too early throws std::out_of_range.

[[nodiscard]] std::string encode_trace(const Trace& trace);
[[nodiscard]] Trace decode_trace(std::string_view bytes);

[[nodiscard]] std::string encode_inputs(const Inputs& inputs);
[[nodiscard]] Inputs decode_inputs(std::string_view bytes);

}  // namespace shardlens
