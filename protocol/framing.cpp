#include "protocol/framing.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include <fmt/format.h>

namespace shardlens {
namespace {

constexpr std::string_view kLengthField = "content-length:";
constexpr std::string_view kHeaderEnd = "\r\n\r\n";

std::size_t find_length_field(std::string_view text) {
  const auto found = std::ranges::search(text, kLengthField, [](char byte, char lower) {
    return std::tolower(static_cast<unsigned char>(byte)) == lower;
  });
  return found.empty() ? std::string_view::npos : found.begin() - text.begin();
}

std::optional<std::size_t> content_length(std::string_view header) {
  const std::size_t field = find_length_field(header);
  if (field == std::string_view::npos) return std::nullopt;
  std::string_view value = header.substr(field + kLengthField.size());
  value = value.substr(0, value.find("\r\n"));
  while (value.starts_with(' ') || value.starts_with('\t')) value.remove_prefix(1);
  while (value.ends_with(' ') || value.ends_with('\t')) value.remove_suffix(1);
  std::size_t length = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), length);
  if (error != std::errc() || end != value.end()) return std::nullopt;
  return length;
}

}  // namespace

void FrameDecoder::feed(std::string_view bytes) {
  buffer_.erase(0, std::exchange(read_, 0));
  if (buffer_.empty()) buffer_.shrink_to_fit();
  buffer_ += bytes;
}

std::optional<WireFrame> FrameDecoder::next() {
  const std::size_t skipped = std::min(to_skip_, unread().size());
  read_ += skipped;
  to_skip_ -= skipped;
  if (to_skip_ > 0 || (lost_ && !find_header())) return std::nullopt;

  if (!body_bytes_) {
    const std::string_view window = unread().substr(0, kMaxHeaderBytes);
    const std::size_t end = window.find(kHeaderEnd);
    if (end == std::string_view::npos) {
      if (window.size() < kMaxHeaderBytes) return std::nullopt;
      read_ += window.size() - kLengthField.size();
      return refuse_header(fmt::format("a header is longer than {} bytes", kMaxHeaderBytes));
    }
    const std::optional<std::size_t> length = content_length(window.substr(0, end));
    read_ += end + kHeaderEnd.size();
    if (!length) return refuse_header("a header has no valid Content-Length");
    if (*length > max_message_bytes_) {
      to_skip_ = *length;
      return WireFrame{.error = fmt::format("a message of {} bytes is over the limit of {} bytes",
                                            *length, max_message_bytes_)};
    }
    body_bytes_ = length;
  }

  if (unread().size() < *body_bytes_) return std::nullopt;
  WireFrame frame{.body = std::string(unread().substr(0, *body_bytes_))};
  read_ += frame.body.size();
  body_bytes_.reset();
  return frame;
}

bool FrameDecoder::find_header() {
  const std::size_t field = find_length_field(unread());
  lost_ = field == std::string_view::npos;
  // The field's name may have been cut in two.
  read_ += lost_ ? unread().size() - std::min(unread().size(), kLengthField.size()) : field;
  return !lost_;
}

WireFrame FrameDecoder::refuse_header(std::string error) {
  lost_ = true;
  return {.error = std::move(error)};
}

std::string encode_frame(std::string_view body) {
  return fmt::format("Content-Length: {}\r\n\r\n{}", body.size(), body);
}

}  // namespace shardlens
