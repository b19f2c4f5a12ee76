#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace shardlens {

inline constexpr std::size_t kMaxHeaderBytes = std::size_t{8} << 10U;
inline constexpr std::size_t kMaxMessageBytes = std::size_t{64} << 20U;

/// One message of LSP's base protocol, or why one was refused.
struct WireFrame {
  std::string body;
  std::string error;  ///< Empty unless it was refused.

  bool operator==(const WireFrame&) const = default;
};

/// Cuts a byte stream into frames; the result does not depend on how the stream is fed.
///
/// A body over the limit is refused as soon as its header is read, and skipped without being kept.
/// After a broken header, reading goes on at the next `Content-Length`.
class FrameDecoder {
 public:
  explicit FrameDecoder(std::size_t max_message_bytes = kMaxMessageBytes)
      : max_message_bytes_(max_message_bytes) {}

  void feed(std::string_view bytes);
  /// Nothing when more bytes are needed.
  [[nodiscard]] std::optional<WireFrame> next();

 private:
  [[nodiscard]] std::string_view unread() const { return std::string_view(buffer_).substr(read_); }
  bool find_header();
  WireFrame refuse_header(std::string error);

  std::size_t max_message_bytes_;
  std::string buffer_;
  std::size_t read_ = 0;
  std::size_t to_skip_ = 0;
  std::optional<std::size_t> body_bytes_;
  bool lost_ = false;
};

/// `body` with its header.
std::string encode_frame(std::string_view body);

}  // namespace shardlens
