// The machine's limits, as the active kernels can reach them. For benchmarks.
#pragma once

#include "core/index.hpp"

namespace latenta::cpu {

/// Runs `rounds` of multiply-adds on each thread, in the arithmetic that kernels use for `dtype`,
/// and returns the flops done in all.
double run_multiply_adds(DType dtype, Index rounds, int threads);

/// Reads `bytes`, shared among the threads, each as one or four streams, and prefetched into the
/// cache of `level` 1 or 2, or not at all. Which way is fastest depends on the machine.
void read_memory(const std::byte* data, Index bytes, int streams, int level, int threads);

}  // namespace latenta::cpu
