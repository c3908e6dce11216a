#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

#include "latenta/cuda.hpp"

namespace latenta {

/// Calls `body(i)` once for each i in [0, count), and returns when all of those calls have. It may
/// use any threads and any order, or only the calling thread: no task waits for another, or throws.
using Executor = std::function<void(int count, const std::function<void(int)>& body)>;

/// What a call may use besides its arguments. Operators own no memory and keep no state, so calls
/// from many threads are safe as long as each has its own workspace.
struct Context {
  /// Scratch memory on the tensors' device, of any alignment and at least
  /// `workspace_size(args, context)` bytes. That size depends on shapes, dtypes, strides, alignment
  /// and the hardware in use, never on tensor contents.
  std::span<std::byte> workspace{};

  /// If set, replaces `workspace`: called at most once a call, after all checks, with the bytes
  /// needed, which on a CPU may be fewer for short sequences. The memory must live until the
  /// operator returns; on a GPU, until its stream has run it.
  std::function<void*(std::size_t)> allocate{};

  /// How many CPU threads share the work; 0 takes OpenMP's current number, or 1 in a build without
  /// OpenMP. Results do not depend on it.
  int threads = 0;

  /// The cudaStream_t of a call on a GPU; null is the default stream.
  void* stream = nullptr;

  /// If set, GPU kernels report bad index values there.
  ErrorFlag* error_flag = nullptr;

  /// If set, called before a product that cuBLAS does faster than latenta's own GPU kernels.
  std::function<Cublas()> cublas{};

  /// Makes a call check its arguments and run nothing, for a caller with kernels of its own. Any
  /// build then takes tensors on any device.
  bool check_only = false;

  /// With `check_only`: copies bytes from the GPU, so that LATENTA_CHECK=1 can check index values.
  std::function<void(const std::byte* source, std::span<std::byte> target)> copy_to_host{};

  /// If set, is told the name of each kernel once it has run, or on a GPU been queued. A layer's
  /// step is several.
  std::function<void(std::string_view kernel)> on_launch{};

  /// If set, runs the CPU's tasks in the place of OpenMP. It needs `threads`, which is the most
  /// tasks that it is given at once. Results do not depend on who runs them, or in which order.
  Executor executor{};
};

}  // namespace latenta
