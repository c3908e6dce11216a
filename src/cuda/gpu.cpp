#include "cuda/gpu.hpp"

#include <limits>

#include "core/message.hpp"
#include "cuda/backend.hpp"
#include "latenta/error.hpp"

namespace latenta::cuda {
namespace {

/// Looked up, so that the library loads where there is no driver.
struct Driver {
  int (*get_context)(void**);
  int (*set_context)(void*);
};

const Driver& driver(std::string_view op) {
  const auto find = [&](const char* name) {
    void* address = nullptr;
    const cudaError_t status =
        cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr);
    require(op, name, status == cudaSuccess && address == nullptr ? cudaErrorUnknown : status);
    return address;
  };
  static const Driver found{reinterpret_cast<int (*)(void**)>(find("cuCtxGetCurrent")),
                            reinterpret_cast<int (*)(void*)>(find("cuCtxSetCurrent"))};
  return found;
}

}  // namespace

void require(std::string_view op, std::string_view action, cudaError_t status) {
  if (status == cudaSuccess) return;
  const std::string text =
      message(op, ": CUDA failed in ", action, ": ", cudaGetErrorString(status));
  cudaGetLastError();  // Reported here, so not again by the caller's next check
  throw Error(Error::Kind::kDevice, text);
}

DeviceLimits limits_of(const Launch& launch) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    require(launch.op, "asking for the device's limits",
            cudaDeviceGetAttribute(&value, name, launch.device_index));
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8) {
    throw Error(Error::Kind::kValue,
                message(launch.op,
                        ": the tensors must be on a GPU of compute capability 8.0 or later, got ",
                        major, ".", attribute(cudaDevAttrComputeCapabilityMinor)));
  }
  // With few blocks, each block of a small sample takes several tasks, as in a large call.
  return {.multiprocessors = is_replaying() ? 2 : attribute(cudaDevAttrMultiProcessorCount),
          .shared_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .shared_per_multiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          .major = major};
}

// What is restored is the driver's context. A thread with none reports device 0, and setting that
// device would create a context on it, which takes memory there.
OnDevice::OnDevice(std::string_view op, int index) {
  int current = 0;
  require(op, "asking for the current device", cudaGetDevice(&current));
  driver(op).get_context(&previous_);
  if (previous_ != nullptr && current == index) return;
  require(op, "choosing the device", cudaSetDevice(index));
  restore_ = driver(op).set_context;
}

OnDevice::~OnDevice() {
  if (restore_ != nullptr) restore_(previous_);
}

RelaxedCapture::RelaxedCapture(std::string_view op) {
  require(op, "setting the capture mode", cudaThreadExchangeStreamCaptureMode(&mode_));
}

RelaxedCapture::~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

void* pin_memory(std::string_view op, std::size_t bytes) {
  const RelaxedCapture relaxed(op);
  void* memory = nullptr;
  require(op, "pinning memory",
          cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable));
  return memory;
}

Cublas Gpu::borrow_cublas() const {
  const Cublas given = context().cublas();
  // The caller may have gone through devices of its own.
  require(op(), "choosing the device", cudaSetDevice(launch_.device_index));
  return given;
}

cudaLaunchConfig_t Gpu::configure(const void* kernel, Grid grid) const {
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw Error(Error::Kind::kValue,
                message(op(), ": the tensors must fit 2^31 - 1 thread blocks, got ", grid.blocks));
  }
  if (grid.shared_bytes > kSharedWithoutAsking) {
    require(op(), "asking for shared memory",
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 grid.shared_bytes));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream();
  return config;
}

bool Gpu::is_capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  require(op(), "asking whether a graph is captured", cudaStreamIsCapturing(stream(), &status));
  return status != cudaStreamCaptureStatusNone;
}

bool is_capturing(const Launch& launch) { return only_checking || Gpu(launch).is_capturing(); }

void copy_to_host(const Launch& launch, const std::byte* source, std::span<std::byte> target) {
  const Gpu gpu(launch);
  require(
      launch.op, "copying indices to check them",
      cudaMemcpyAsync(target.data(), source, target.size(), cudaMemcpyDeviceToHost, gpu.stream()));
  require(launch.op, "waiting for indices to check them", cudaStreamSynchronize(gpu.stream()));
}

}  // namespace latenta::cuda
