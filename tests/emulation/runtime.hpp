// What tests set and read of the emulated runtime.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace emulation {

struct Device {
  int major = 9;
  int multiprocessors = 4;
  int shared_per_block = 227 << 10;
  int shared_per_multiprocessor = 228 << 10;
};

inline constexpr std::uintptr_t kCublas = 1;

struct Runtime {
  Device device;                                  ///< All devices are alike.
  int tensor_device = 0;                          ///< Which of them every tensor is on
  std::set<std::pair<int, std::uintptr_t>> used;  ///< The devices and streams of all launches

  /// Kernels, by address: those launched to be checked, and those launched for the caller.
  std::set<std::uintptr_t> checked;
  std::set<std::uintptr_t> launched;
  std::set<std::pair<int, int>> blocks;  ///< Threads and shared bytes, in the caller's launches
  int checks = 0;                        ///< Each waits for its stream once
  std::uintptr_t idle = 0;       ///< A planted fault: this kernel does nothing. kCublas is one too
  bool cublas_declines = false;  ///< Outside a check

  /// While a graph is captured, work is recorded and not run, but for streams made meanwhile.
  bool capturing = false;
  std::vector<std::function<std::string()>> graph;
};

Runtime& runtime();

/// Of this thread; -1 if it has no context.
int current_device();

/// Whether this thread is checking a kernel. The library relaxes the capture mode for that.
bool is_checking();

/// Runs a kernel's work now, or records it. Returns what went wrong, or nothing. It refuses a
/// kernel that has not been checked on this device, and keeps checks out of the statistics.
std::string submit(std::uintptr_t kernel, void* stream, std::function<std::string()> work);

}  // namespace emulation
