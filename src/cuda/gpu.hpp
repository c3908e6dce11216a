// The device and stream of one call, and checked launches on them.
#pragma once

#include <cuda_runtime.h>

#include <string_view>

#include "core/kernel_table.hpp"
#include "cuda/script.hpp"
#include "cuda/tiles.hpp"

namespace latenta::cuda {

/// Throws Error unless `status` is success.
void require(std::string_view op, std::string_view action, cudaError_t status);

/// Throws Error for a device older than Ampere.
DeviceLimits limits_of(const Launch& launch);

/// Makes a device the thread's current one while it lives.
class OnDevice {
 public:
  OnDevice(std::string_view op, int index);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  void* previous_ = nullptr;  ///< A driver context, or none
  int (*restore_)(void*) = nullptr;
};

/// While it lives, this thread may allocate and wait without ending a capture that is under way.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(std::string_view op);
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Host memory that every GPU can read and write at the same address.
void* pin_memory(std::string_view op, std::size_t bytes);

struct Grid {
  Index blocks;
  int threads;
  int shared_bytes = 0;
};

class Gpu {
 public:
  explicit Gpu(const Launch& launch)
      : launch_(launch), limits_(limits_of(launch)), on_device_(launch.op, launch.device_index) {}

  [[nodiscard]] const DeviceLimits& limits() const { return limits_; }
  [[nodiscard]] std::string_view op() const { return launch_.op; }
  [[nodiscard]] const Context& context() const { return *launch_.context; }
  [[nodiscard]] cudaStream_t stream() const { return static_cast<cudaStream_t>(context().stream); }

  [[nodiscard]] bool is_capturing() const;

  /// Asks the caller for its cuBLAS, which must be set.
  [[nodiscard]] Cublas borrow_cublas() const;

  /// Null if the caller gave no flag.
  [[nodiscard]] std::int32_t* error_word() const {
    return context().error_flag == nullptr ? nullptr : context().error_flag->word();
  }

  /// Every launch goes through here. An empty grid does nothing.
  template <typename Params>
  void run(void (*kernel)(Params), Grid grid, const Params& params) const {
    if (grid.blocks == 0) return;
    const cudaLaunchConfig_t config = configure(reinterpret_cast<const void*>(kernel), grid);
    if (!should_launch(reinterpret_cast<const void*>(kernel))) return;
    require(op(), "launching a kernel", cudaLaunchKernelEx(&config, kernel, params));
  }

 private:
  [[nodiscard]] cudaLaunchConfig_t configure(const void* kernel, Grid grid) const;

  const Launch& launch_;
  DeviceLimits limits_;
  OnDevice on_device_;
};

}  // namespace latenta::cuda
