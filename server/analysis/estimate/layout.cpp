#include "server/analysis/estimate/layout.h"

#include <iterator>

namespace shardlens::estimate {

double elements_of(const TensorType& type) {
  double elements = 1;
  for (const std::int64_t size : type.shape) elements *= static_cast<double>(size);
  return elements;
}

double footprint(const TensorType& type) {
  double bytes = type.item_bytes;
  for (int position = 1; position <= std::ssize(type.shape); ++position) {
    const double size = size_from_end(type, position);
    if (size == 0 || stride_from_end(type, position) != 0) bytes *= size;
  }
  return bytes;
}

double size_from_end(const TensorType& type, int position) {
  const bool exists = position >= 1 && position <= std::ssize(type.shape);
  return exists ? static_cast<double>(type.shape[type.shape.size() - position]) : 1;
}

std::int64_t stride_from_end(const TensorType& type, int position) {
  const bool exists = position >= 1 && position <= std::ssize(type.strides);
  return exists ? type.strides[type.strides.size() - position] : 0;
}

int innermost_from_end(const TensorType& type) {
  int innermost = 0;
  for (int position = 1; position <= std::ssize(type.shape); ++position) {
    const std::int64_t stride = stride_from_end(type, position);
    if (size_from_end(type, position) <= 1 || stride == 0) continue;
    if (innermost == 0 || stride < stride_from_end(type, innermost)) innermost = position;
  }
  return innermost;
}

bool is_contiguous(const TensorType& type) {
  double expected = 1;
  for (int position = 1; position <= std::ssize(type.shape); ++position) {
    const double size = size_from_end(type, position);
    if (size > 1 && static_cast<double>(stride_from_end(type, position)) != expected) return false;
    expected *= size;
  }
  return true;
}

bool are_laid_out_alike(const TensorType& one, const TensorType& other) {
  if (elements_of(one) != elements_of(other)) return false;
  for (int position = 1; position <= std::ssize(one.shape); ++position) {
    if (size_from_end(one, position) > 1 &&
        stride_from_end(one, position) != stride_from_end(other, position)) {
      return false;
    }
  }
  return true;
}

}  // namespace shardlens::estimate
