// The cuBLAS functions that latenta looks up, after their documentation: column-major, and strict
// about leading dimensions.
// NOLINTBEGIN(readability-identifier-naming)
#include <algorithm>
#include <array>
#include <cstddef>
#include <numeric>
#include <vector>

#include "emulator.hpp"
#include "runtime.hpp"

namespace {

constexpr int kFloat32 = 0;
constexpr int kInt8 = 3;
constexpr int kInt32 = 10;
constexpr int kBFloat16 = 14;
constexpr int kInvalidValue = 7;
constexpr int kExecutionFailed = 13;
constexpr int kNotSupported = 15;

/// Tests make one as four 64-bit words.
struct Handle {
  void* stream;
  std::int64_t math_mode;
  std::size_t workspace_bytes;
  std::size_t bytes_at_last_product;
};

/// `rows` stored rows of `width`, as dense floats, transposed if asked.
std::vector<float> gather(const void* data, int type, std::size_t step, std::size_t rows,
                          std::size_t width, bool transposed) {
  std::vector<float> values(rows * width);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::size_t at = i / width * step + i % width;
    values[transposed ? i % width * rows + i / width : i] =
        type == kFloat32
            ? static_cast<const float*>(data)[at]
            : emulation::widen(static_cast<const std::uint16_t*>(data)[at], type == kBFloat16);
  }
  return values;
}

[[gnu::no_sanitize("address", "undefined")]] void multiply_floats(const float* a, const float* b,
                                                                  int depth, int pitch,
                                                                  float* sums) {
  double exact[8] = {};
  for (std::ptrdiff_t k = 0; k < depth; ++k) {
    for (int i = 0; i < 8; ++i) exact[i] += double{a[k]} * b[k * pitch + i];
  }
  for (int i = 0; i < 8; ++i) sums[i] = static_cast<float>(exact[i]);
}

/// c [m, n] = a [k, m]^T . b [k, n]
[[gnu::no_sanitize("undefined")]] void multiply_integers(int m, int n, int k, const void* a,
                                                         int lda, const void* b, int ldb, void* c,
                                                         int ldc) {
  for (std::ptrdiff_t j = 0; j < n; ++j) {
    for (std::ptrdiff_t i = 0; i < m; ++i) {
      const auto* left = static_cast<const std::int8_t*>(a) + i * lda;
      static_cast<std::int32_t*>(c)[j * ldc + i] =
          std::inner_product(left, left + k, static_cast<const std::int8_t*>(b) + j * ldb, 0);
    }
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cublasGetStream_v2(Handle* handle, void** stream) {
  *stream = handle->stream;
  return 0;
}

int cublasSetStream_v2(Handle* handle, void* stream) {
  handle->stream = stream;
  handle->workspace_bytes = 0;
  return 0;
}

int cublasSetWorkspace_v2(Handle* handle, void* workspace, std::size_t bytes) {
  handle->workspace_bytes = workspace == nullptr ? 0 : bytes;
  return 0;
}

int cublasGetMathMode(Handle* handle, int* mode) {
  *mode = static_cast<int>(handle->math_mode);
  return 0;
}

int cublasSetMathMode(Handle* handle, int mode) {
  handle->math_mode = mode;
  return 0;
}

/// c [m, n] = op(a) [m, k] . op(b) [k, n]
int cublasGemmEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k,
                 const void* alpha, const void* a, int a_type, int lda, const void* b, int b_type,
                 int ldb, const void* beta, void* c, int c_type, int ldc, int compute_type,
                 int algorithm) {
  handle->bytes_at_last_product = handle->workspace_bytes;
  if (lda < std::max(1, transpose_a != 0 ? k : m) || ldb < std::max(1, transpose_b != 0 ? n : k) ||
      ldc < std::max(1, m)) {
    return kInvalidValue;
  }
  const bool integers = a_type == kInt8;
  if (a_type != b_type || (integers ? c_type != kInt32 : c_type != a_type && c_type != kFloat32))
    return kNotSupported;
  const auto addresses = reinterpret_cast<std::uintptr_t>(a) | reinterpret_cast<std::uintptr_t>(b);
  if (integers && (transpose_a == 0 || transpose_b != 0 || (addresses | lda | ldb) % 4 != 0))
    return kNotSupported;
  // Anything but a plain product in full precision is a mistake of latenta's.
  const auto is = [&](const void* number, int value) {
    return integers ? *static_cast<const std::int32_t*>(number) == value
                    : *static_cast<const float*>(number) == static_cast<float>(value);
  };
  if (!is(alpha, 1) || !is(beta, 0) || compute_type != (integers ? 72 : 68) || algorithm != -1 ||
      handle->math_mode != 16) {
    return kInvalidValue;
  }
  if (emulation::runtime().cublas_declines && !emulation::is_checking()) return kNotSupported;
  const auto work = [=]() -> std::string {
    ++emulation::settings.statistics.cublas_calls;
    if (integers) {
      multiply_integers(m, n, k, a, lda, b, ldb, c, ldc);
      return "";
    }
    // op(a) as [k, m], with room to read eight columns from any place, and op(b) as [n, k]
    std::vector<float> left =
        transpose_a != 0 ? gather(a, a_type, lda, m, k, true) : gather(a, a_type, lda, k, m, false);
    left.resize(left.size() + 8);
    const std::vector<float> right =
        transpose_b != 0 ? gather(b, b_type, ldb, k, n, true) : gather(b, b_type, ldb, n, k, false);
    const auto multiply =
        a_type == kFloat32 ? multiply_floats : emulation::multiply_on_tensor_cores;
    std::array<float, 8> sums{};
    for (std::ptrdiff_t j = 0; j < n; ++j) {
      for (std::ptrdiff_t i = 0; i < m; ++i) {
        if (i % 8 == 0) {
          sums = {};
          multiply(&right[j * k], &left[i], k, m, sums.data());
        }
        const float sum = sums.at(i % 8);
        if (c_type == kFloat32) {
          static_cast<float*>(c)[j * ldc + i] = sum;
        } else {
          static_cast<std::uint16_t*>(c)[j * ldc + i] = emulation::narrow(sum, c_type == kBFloat16);
        }
      }
    }
    return "";
  };
  return emulation::submit(emulation::kCublas, handle->stream, work).empty() ? 0 : kExecutionFailed;
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
