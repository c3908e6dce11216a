// Runs CUDA thread blocks on the host, one at a time, with a fiber for each thread.
//
// It is stricter than a GPU, so that a race always shows. A warp runs alone from one barrier to the
// next, in an order that tests vary; a lane runs alone from one warp-wide instruction to the next;
// shared memory starts as NaN; and an asynchronous copy spoils its target at once, but lands only
// when its thread waits for it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>

namespace emulation {

inline constexpr int kLanes = 32;

/// The shared address of a block's memory, after the part that CUDA keeps.
inline constexpr int kFirstShared = 1024;

/// Where in a kernel's source an instruction stands.
struct Site {
  const char* file;
  int line;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

/// Of warps within a block, of lanes within a warp, and of blocks.
enum class Order : std::uint8_t { kForward, kReverse, kShuffled };

struct Statistics {
  std::int64_t launches = 0;
  std::int64_t mma = 0;
  std::int64_t wgmma = 0;           ///< For each warp
  std::int64_t bank_conflicts = 0;  ///< In ldmatrix
  std::int64_t copied_bytes = 0;    ///< By cp.async, from global memory
  std::int64_t boxed_bytes = 0;     ///< By TMA
  std::int64_t cublas_calls = 0;
};

struct Settings {
  Order order = Order::kShuffled;
  Statistics statistics;

  /// While set, notes each instruction that can be broken, as "barrier file:line".
  bool tracing = false;
  std::set<std::string> traced;
  /// While tracing, one of those. A barrier or a wait is left out; ldmatrix or mma has two
  /// registers swapped.
  std::string broken;
};

inline Settings settings;

/// Notes the instruction, and says whether it is the one to break.
bool trace(std::string_view kind, Site site);

[[gnu::no_sanitize("address", "undefined")]] inline bool is_broken(const char* kind, Site site) {
  return settings.tracing && trace(kind, site);
}

struct Coordinate {
  unsigned x;
};

struct Place {
  Coordinate thread;
  Coordinate block;
  Coordinate threads;
  Coordinate blocks;
  std::span<std::byte> shared;
};

/// Of the thread that runs now.
extern Place place;

/// Runs `kernel` on every thread. Returns what a thread did wrong, or nothing.
std::string run_grid(unsigned blocks, unsigned threads, std::size_t shared_bytes,
                     const std::function<void()>& kernel);

// For the thread that runs now.

/// Ends the launch.
[[noreturn]] void fail(const char* problem, Site site);

void barrier(Site site);

/// Each lane's operands, which also take its results.
using Operands = std::array<void*, kLanes>;

/// Waits until all lanes are here, and runs `instruction` once. It returns a problem, or null.
void warp_wide(const char* (*instruction)(const Operands&), void* operands, Site site);

/// Whether `size` bytes at `offset` are aligned, and lie in shared memory.
bool is_shared_chunk(int offset, int size = 16);

using Chunk = std::array<std::byte, 16>;
void start_copy(int offset, const Chunk& bytes, int size, Site site);
void commit_copies();
void wait_for_copies(int pending, Site site);

// The tensor cores.

struct LoadMatrices {
  int offset;
  bool transposed;
  std::uint32_t registers[4];
};

struct Mma {
  bool bfloat16;
  std::uint32_t a[4];
  std::uint32_t b[2];
  float c[4];
};

const char* load_matrices(const Operands& lanes);
const char* mma(const Operands& lanes);
const char* mma_int8(const Operands& lanes);  ///< `c` holds the bits of int32.

/// sums [8] += a [depth] . b [depth, 8], of 16-bit values, as the emulated device's tensor cores
/// sum.
void multiply_on_tensor_cores(const float* a, const float* b, int depth, int pitch, float* sums);

/// To nearest, ties to even.
std::uint16_t narrow(float value, bool bfloat16);
float widen(std::uint16_t bits, bool bfloat16);

}  // namespace emulation
