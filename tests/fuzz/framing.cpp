// Any bytes give the same frames however they are cut, and each frame is a message or an RpcError.

#include "protocol/framing.h"

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "protocol/json_rpc.h"

namespace {

using namespace shardlens;

std::vector<WireFrame> decode(std::string_view stream, std::size_t piece) {
  constexpr std::size_t kReachableLimit = 1024;
  FrameDecoder decoder(kReachableLimit);
  std::vector<WireFrame> frames;
  for (std::size_t i = 0; i < stream.size(); i += piece) {
    decoder.feed(stream.substr(i, piece));
    while (auto frame = decoder.next()) frames.push_back(std::move(*frame));
  }
  return frames;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view stream(reinterpret_cast<const char*>(data), size);
  const std::vector<WireFrame> frames = decode(stream, size);
  if (frames != decode(stream, 1 + (size % 13))) std::abort();
  for (const WireFrame& frame : frames) {
    try {
      const Json message = parse_message(frame.body);
      if (kind_of_message(message) == MessageKind::kRequest) {
        result_body(id_of_message(message), message);
      }
    } catch (const RpcError& error) {
      if (parse_message(error_body(nullptr, error)).empty()) std::abort();
    }
  }
  return 0;
}
