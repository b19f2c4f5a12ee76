#include "server/trace/tensor_type.h"

#include <functional>
#include <numeric>

namespace shardlens {

std::int64_t TensorType::elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

}  // namespace shardlens
