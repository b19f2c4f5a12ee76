#pragma once

#include "server/trace/tensor_type.h"

/// How a tensor lies in memory. Sizes are floating point, so that no product overflows.
namespace shardlens::estimate {

double elements_of(const TensorType& type);
/// The bytes that it occupies: a dimension that is expanded counts once.
double footprint(const TensorType& type);
/// The size of a dimension, counted from the end: 1 is the last. 1 if there is none.
double size_from_end(const TensorType& type, int position);
/// The stride of a dimension that is counted likewise; 0 if there is none.
std::int64_t stride_from_end(const TensorType& type, int position);
/// The dimension, counted likewise, along which elements lie closest; 0 for a single element.
int innermost_from_end(const TensorType& type);
bool is_contiguous(const TensorType& type);
/// Whether both have the same shape, and their elements in the same order with the same gaps.
bool are_laid_out_alike(const TensorType& one, const TensorType& other);

}  // namespace shardlens::estimate
