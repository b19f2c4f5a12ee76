#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

namespace shardlens::backend {

/// Reads what `shardlens/jobs/validate/backend/native.py` wrote: the fields of records in their
/// order, one word each, and lists with their length first. Texts and tensors are positions in side
/// tables.
class Message {
 public:
  Message(at::Tensor words, std::vector<std::string> texts, std::vector<at::Tensor> tensors)
      : words_(std::move(words)), texts_(std::move(texts)), tensors_(std::move(tensors)) {}

  std::int64_t integer() {
    TORCH_CHECK(next_ < words_.numel(), "the message to the backend ends too early");
    return static_cast<const std::int64_t*>(words_.const_data_ptr())[next_++];
  }
  bool flag() { return integer() != 0; }
  double real() { return std::bit_cast<double>(integer()); }
  std::string text() { return texts_.at(integer()); }

  /// Undefined where Python had `None`.
  at::Tensor tensor() {
    const std::int64_t position = integer();
    return position < 0 ? at::Tensor() : tensors_.at(position);
  }

  template <typename Read>
  auto list(Read read) {
    std::vector<std::invoke_result_t<Read, Message&>> items;
    for (std::int64_t left = integer(); left > 0; --left) items.push_back(read(*this));
    return items;
  }
  std::vector<std::int64_t> integers() { return list(read_integer); }
  std::vector<at::Tensor> tensors() { return list(read_tensor); }

 private:
  static std::int64_t read_integer(Message& message) { return message.integer(); }
  static at::Tensor read_tensor(Message& message) { return message.tensor(); }

  at::Tensor words_;
  std::vector<std::string> texts_;
  std::vector<at::Tensor> tensors_;
  std::int64_t next_ = 0;
};

}  // namespace shardlens::backend
