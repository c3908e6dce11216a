// Plain products through the caller's cuBLAS, whose functions are looked up at run time.
#pragma once

#include "core/matmul.hpp"
#include "cuda/gpu.hpp"

namespace latenta::cuda {

/// out [T, 1, N] = a [T, 1, K] . b [1, K, N], summed in float32 throughout. Returns false, having
/// written nothing, if the caller gave no cuBLAS or it does not take these dtypes and strides.
bool multiply_with_cublas(const Gpu& gpu, const Matmul& matmul, const TensorView& out);

}  // namespace latenta::cuda
