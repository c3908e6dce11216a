// What the rest of the library sees of the CUDA back end. Without nvcc, absent.cpp stands in.
#pragma once

#include <span>

#include "core/index.hpp"
#include "core/kernel_table.hpp"

namespace latenta::cuda {

/// The most entries along an axis, attention rows in a call, and keys in a sequence. Kernels count
/// these in 32 bits; offsets are 64-bit.
inline constexpr Index kMaxCount = Index{1} << 30;

/// Null in a build without CUDA. Does not start CUDA.
const KernelTable* kernels();

/// While this is set, the table's entries only check their kernels, and launch nothing. A call of
/// several operators goes through them all like that before the first one writes.
inline thread_local bool only_checking = false;

/// Whether what is launched now does not run now: a graph is captured, or `only_checking` is set.
bool is_capturing(const Launch& launch);

/// Waits for the launch's stream.
void copy_to_host(const Launch& launch, const std::byte* source, std::span<std::byte> target);

}  // namespace latenta::cuda
