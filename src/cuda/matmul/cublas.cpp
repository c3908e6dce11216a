#include "cuda/matmul/cublas.hpp"

#include <dlfcn.h>

#include <array>
#include <bit>
#include <limits>
#include <optional>

#include "core/message.hpp"
#include "latenta/error.hpp"

namespace latenta::cuda {
namespace {

// Values from cublas_api.h and library_types.h, which the build does not need.
constexpr int kAsStored = 0;
constexpr int kTransposed = 1;
constexpr int kComputeFloat32 = 68;
constexpr int kComputeInt32 = 72;
constexpr int kDefaultAlgorithm = -1;
constexpr int kNotSupported = 15;
/// No TF32, and no partial sums in the output's 16 bits.
constexpr int kFullPrecision = 16;

int code_of(DType dtype) {
  if (dtype == DType::kInt8) return 3;
  if (dtype == DType::kInt32) return 10;
  if (dtype == DType::kBFloat16) return 14;
  return dtype == DType::kFloat16 ? 2 : 0;
}

/// The distance between `rows` dense rows of `width`, if cuBLAS can take it.
std::optional<int> leading(Index stride, Index rows, Index width) {
  if (rows == 1) stride = width;
  if (stride < width || stride > std::numeric_limits<int>::max()) return std::nullopt;
  return static_cast<int>(stride);
}

class Library {
 public:
  Library(std::string_view op, Cublas given) : op_(op), given_(given) {}

  template <typename... Arguments>
  int call(const char* name, Arguments... arguments) const {
    void* address = dlsym(given_.library == nullptr ? RTLD_DEFAULT : given_.library, name);
    if (address == nullptr) {
      throw Error(Error::Kind::kValue,
                  message(op_, ": context.cublas must give a library that has ", name));
    }
    const int status =
        reinterpret_cast<int (*)(void*, Arguments...)>(address)(given_.handle, arguments...);
    if (status == 0 || status == kNotSupported) return status;
    throw Error(Error::Kind::kDevice, message(op_, ": ", name, " failed with status ", status));
  }

 private:
  std::string_view op_;
  Cublas given_;
};

/// The leading dimensions of a, b and out; none if cuBLAS cannot take one.
std::optional<std::array<int, 3>> steps_of(const Matmul& matmul, const TensorView& out) {
  const TensorView& a = matmul.a;
  const TensorView& b = matmul.b;
  const Index tokens = a.shape[0];
  const Index depth = a.shape[2];
  const Index columns = b.shape[2];
  const std::optional<int> a_step = leading(a.strides[0], tokens, depth);
  const std::optional<int> b_step = matmul.dense_along_k() ? leading(b.strides[2], columns, depth)
                                                           : leading(b.strides[1], depth, columns);
  const std::optional<int> out_step = leading(out.strides[0], tokens, columns);
  if (!a_step || !b_step || !out_step) return std::nullopt;
  return std::array{*a_step, *b_step, *out_step};
}

/// Stands for cuBLAS among the kernels of a script.
constexpr char kCublasKernel = 0;

}  // namespace

bool cublas_takes(const Gpu& gpu, const Matmul& matmul, const TensorView& out) {
  return gpu.context().cublas && steps_of(matmul, out) && matmul.a.shape[2] > 0 && out.size() > 0 &&
         (out.dtype == matmul.a.dtype || out.dtype == DType::kFloat32 || matmul.integers) &&
         gpu.borrow_cublas().handle != nullptr;
}

void set_cublas_stream(std::string_view op, const Cublas& given, cudaStream_t stream) {
  Library(op, given).call("cublasSetStream_v2", stream);
}

bool multiply_with_cublas(const Gpu& gpu, const Matmul& matmul, const TensorView& out) {
  const TensorView& a = matmul.a;
  const TensorView& b = matmul.b;
  const Index tokens = a.shape[0];
  const Index depth = a.shape[2];
  const Index columns = b.shape[2];
  const bool dense_along_k = matmul.dense_along_k();
  const std::optional<std::array<int, 3>> steps = steps_of(matmul, out);
  if (!steps) return false;
  const auto [a_step, b_step, out_step] = *steps;
  const Cublas given = gpu.borrow_cublas();
  const Library cublas(gpu.op(), given);

  // Setting the stream also drops any workspace that the handle has.
  cudaStream_t stream = nullptr;
  cublas.call("cublasGetStream_v2", &stream);
  if (stream != gpu.stream()) {
    throw Error(
        Error::Kind::kValue,
        message(gpu.op(), ": context.cublas must give a handle that is set to context.stream"));
  }
  if (!should_launch(&kCublasKernel)) return true;
  int mode = 0;
  cublas.call("cublasGetMathMode", &mode);
  cublas.call("cublasSetMathMode", kFullPrecision);
  const auto restore = [&] {
    cublas.call("cublasSetMathMode", mode);
    if (given.workspace != nullptr) cublas.call("cublasSetStream_v2", stream);
  };
  // cuBLAS is column-major, so it computes out^T = b^T . a^T.
  const bool integers = a.dtype == DType::kInt8;
  const std::int32_t one = integers ? 1 : std::bit_cast<std::int32_t>(1.0F);
  const std::int32_t zero = 0;
  int status = 0;
  try {
    if (given.workspace != nullptr)
      cublas.call("cublasSetWorkspace_v2", given.workspace, given.workspace_bytes);
    status =
        cublas.call("cublasGemmEx", dense_along_k ? kTransposed : kAsStored, kAsStored,
                    static_cast<int>(columns), static_cast<int>(tokens), static_cast<int>(depth),
                    static_cast<const void*>(&one), static_cast<const void*>(b.data),
                    code_of(b.dtype), b_step, static_cast<const void*>(a.data), code_of(a.dtype),
                    a_step, static_cast<const void*>(&zero), out.data, code_of(out.dtype), out_step,
                    integers ? kComputeInt32 : kComputeFloat32, kDefaultAlgorithm);
  } catch (const Error&) {
    restore();
    throw;
  }
  restore();
  if (status != 0 && is_replaying())
    throw Error(Error::Kind::kDevice, "cublasGemmEx did not support it");
  return status == 0;
}

}  // namespace latenta::cuda
