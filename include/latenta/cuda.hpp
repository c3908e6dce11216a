// What a call on an NVIDIA GPU takes from its caller. This header needs no CUDA toolkit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace latenta {

/// The GPU architectures in this build, such as "80-real 90"; empty if it was built without nvcc.
[[nodiscard]] std::string cuda_architectures();

/// Where GPU kernels report an index that is out of range. It is a word of pinned host memory, so
/// reading it costs no copy. It must outlive the calls and graphs that were given it.
class ErrorFlag {
 public:
  /// Starts CUDA on that device. May be called while a graph is being captured.
  explicit ErrorFlag(int device_index);
  ~ErrorFlag();
  ErrorFlag(const ErrorFlag&) = delete;
  ErrorFlag& operator=(const ErrorFlag&) = delete;

  /// If a kernel has set the flag, clears it and throws Error, which names the operator and the
  /// argument. It does not wait for kernels: synchronise their stream first.
  void check();

  [[nodiscard]] std::int32_t* word() const { return word_; }

 private:
  std::int32_t* word_ = nullptr;
};

/// The caller's cuBLAS. latenta links none of its own.
struct Cublas {
  /// A cublasHandle_t that is set to the call's stream, with scalars on the host. Null: none.
  void* handle = nullptr;
  /// The library that made it, from dlopen; null if the program links it.
  void* library = nullptr;
  /// If set, device memory at a multiple of 256, which the handle gets for one product. It then
  /// has cuBLAS's default again, with which a captured graph would allocate.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

}  // namespace latenta
