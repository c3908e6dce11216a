// A CUDA runtime that refuses what the real one refuses.
#include "runtime.hpp"

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "bulk_copies.hpp"

namespace {

thread_local std::string last_problem;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

std::recursive_mutex one_at_a_time;
std::map<std::pair<int, const void*>, std::size_t> shared_granted;

std::set<std::pair<int, std::uintptr_t>> ever_checked;
std::set<void*> made_streams;

/// A device's context is the address of its entry.
std::array<int, 8> contexts{0, 1, 2, 3, 4, 5, 6, 7};
thread_local int* current_context = nullptr;

int get_context(void** context) {
  *context = current_context;
  return 0;
}

int set_context(void* context) {
  current_context = static_cast<int*>(context);
  return 0;
}

cudaError_t status_of(std::string problem) {
  last_problem = std::move(problem);
  return last_problem.empty() ? cudaSuccess : cudaErrorUnknown;
}

bool is_captured(void* stream) {
  const std::scoped_lock lock(one_at_a_time);
  return emulation::runtime().capturing && !made_streams.contains(stream);
}

/// For a call that may wait. Only the relaxed mode allows it beside a capture, on another stream.
cudaError_t unless_capturing(bool is_part_of_it) {
  const bool forbidden = emulation::runtime().capturing &&
                         (is_part_of_it || capture_mode != cudaStreamCaptureModeRelaxed);
  return status_of(forbidden ? "not permitted while a graph is captured" : "");
}

}  // namespace

namespace emulation {

Runtime& runtime() {
  static Runtime all;
  return all;
}

int current_device() { return current_context == nullptr ? -1 : *current_context; }

bool is_checking() { return capture_mode == cudaStreamCaptureModeRelaxed; }

std::string submit(std::uintptr_t kernel, void* stream, std::function<std::string()> work) {
  const std::scoped_lock lock(one_at_a_time);
  if (is_checking()) {
    if (is_captured(stream)) return "a check within a capture";
    ever_checked.emplace(current_device(), kernel);
    runtime().checked.insert(kernel);
    const Statistics statistics = settings.statistics;
    const std::set<std::string> traced = settings.traced;
    const std::string problem = kernel == runtime().idle ? "" : work();
    settings.statistics = statistics;
    settings.traced = traced;
    return problem;
  }
  if (!ever_checked.contains({current_device(), kernel})) return "a kernel that was never checked";
  runtime().launched.insert(kernel);
  if (kernel == runtime().idle) return "";
  if (!runtime().capturing) return work();
  runtime().graph.push_back(std::move(work));
  return "";
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> body) {
  const std::scoped_lock lock(one_at_a_time);
  const auto granted = shared_granted.find({current_device(), kernel});
  if (config.dynamicSmemBytes > (granted == shared_granted.end() ? 48 << 10 : granted->second)) {
    return status_of("more shared memory than was asked for");
  }
  if (config.gridDim.x == 0 || config.blockDim.x == 0 || config.blockDim.x > 1024)
    return status_of("an invalid grid");
  if (current_device() != runtime().tensor_device) return status_of("a launch on another device");
  if (!is_checking()) {
    ++settings.statistics.launches;
    runtime().blocks.emplace(config.blockDim.x, config.dynamicSmemBytes);
    runtime().used.emplace(current_device(), reinterpret_cast<std::uintptr_t>(config.stream));
  }
  const auto address = reinterpret_cast<std::uintptr_t>(kernel);
  return status_of(submit(address, config.stream, [config, body = std::move(body)] {
    return run_grid(config.gridDim.x, config.blockDim.x, config.dynamicSmemBytes, body);
  }));
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t /*error*/) { return last_problem.c_str(); }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* index) {
  *index = std::max(emulation::current_device(), 0);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  current_context = &contexts.at(index);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned /*version*/,
                                             unsigned /*flags*/, void* /*status*/) {
  const std::string_view wanted = name;
  if (wanted == "cuCtxGetCurrent") *address = reinterpret_cast<void*>(get_context);
  if (wanted == "cuCtxSetCurrent") *address = reinterpret_cast<void*>(set_context);
  if (wanted == "cuTensorMapEncodeTiled")
    *address = reinterpret_cast<void*>(emulation::encode_tiled);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int /*index*/) {
  const emulation::Device& device = emulation::runtime().device;
  *value = std::array{device.major, 0, device.multiprocessors, device.shared_per_block,
                      device.shared_per_multiprocessor}
               .at(name);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*name*/, int value) {
  if (value > emulation::runtime().device.shared_per_block)
    return status_of("more shared memory than the device has");
  const std::scoped_lock lock(one_at_a_time);
  shared_granted[{emulation::current_device(), kernel}] = value;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  if (unless_capturing(false) != cudaSuccess) return cudaErrorUnknown;
  *memory = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes,
                            cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  std::memcpy(target, source, bytes);
  return unless_capturing(is_captured(stream));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) return status_of("a stream that waits for the default one");
  const std::scoped_lock lock(one_at_a_time);
  *stream = static_cast<cudaStream_t>(*made_streams.insert(std::malloc(1)).first);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::scoped_lock lock(one_at_a_time);
  if (made_streams.erase(stream) == 0) std::abort();
  std::free(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (emulation::is_checking()) ++emulation::runtime().checks;
  return unless_capturing(is_captured(stream));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
