// Who a thread is, and what a warp works out together.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "cuda/bad_index.hpp"
#include "cuda/ptx.cuh"
#include "cuda/tiles.hpp"

namespace latenta::cuda {

/// Launch bounds for 64 registers a thread. Given no number of blocks, the assembler may spill in
/// order to fit more.
template <int kThreads>
inline constexpr int kLightResident = 1024 / kThreads;

LATENTA_DEVICE int thread_id() { return static_cast<int>(threadIdx.x); }
LATENTA_DEVICE int lane_id() { return static_cast<int>(threadIdx.x % kWarp); }
LATENTA_DEVICE int warp_id() { return static_cast<int>(threadIdx.x / kWarp); }

/// Among all threads, or warps, of the grid.
LATENTA_DEVICE Index grid_thread() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }
LATENTA_DEVICE Index grid_warp() { return grid_thread() / kWarp; }

template <typename T>
LATENTA_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(shared_memory() + offset);
}

template <typename T>
LATENTA_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
LATENTA_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

/// Rounds up, in the type of its operands: 64-bit division is slow on a GPU.
LATENTA_DEVICE constexpr int parts_of(int count, int size) {
  return static_cast<int>((static_cast<unsigned>(count) + size - 1) / size);
}

/// Over each group of kLanes neighbouring lanes. All of them get the same bits.
template <int kLanes = kWarp, typename T>
LATENTA_DEVICE T sum_of_lanes(T value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

/// Passes over a NaN.
template <int kLanes = kWarp>
LATENTA_DEVICE float max_of_lanes(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

/// `word` is an ErrorFlag's, or null.
LATENTA_DEVICE void report(std::int32_t* word, BadIndex bad) {
  if (word != nullptr) *static_cast<volatile std::int32_t*>(word) = static_cast<std::int32_t>(bad);
}

}  // namespace latenta::cuda
