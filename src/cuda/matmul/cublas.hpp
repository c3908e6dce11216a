// Plain products through the caller's cuBLAS, whose functions are looked up at run time.
#pragma once

#include "core/matmul.hpp"
#include "cuda/gpu.hpp"

namespace latenta::cuda {

/// Whether the caller gave a cuBLAS, and these dtypes and strides suit it.
bool cublas_takes(const Gpu& gpu, const Matmul& matmul, const TensorView& out);

/// Sets the caller's handle to another stream, which drops the workspace that it has.
void set_cublas_stream(std::string_view op, const Cublas& given, cudaStream_t stream);

/// out [T, 1, N] = a [T, 1, K] . b [1, K, N], summed in float32 or int32 throughout, for a product
/// that `cublas_takes`. Returns false, having written nothing, if cuBLAS declines it after all.
bool multiply_with_cublas(const Gpu& gpu, const Matmul& matmul, const TensorView& out);

}  // namespace latenta::cuda
