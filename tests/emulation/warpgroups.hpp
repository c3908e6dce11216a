// Hopper's asynchronous products. Each warp of a warpgroup has 16 rows, and is emulated alone.
//
// A product's sums are NaN until the wait that covers it. It is an error to write them meanwhile,
// or to change an operand; to start one without a fence since the last wait; and to read shared
// memory that all threads have not published before a barrier.
#pragma once

#include "emulator.hpp"

namespace emulation {

/// One lane's operands.
struct Wgmma {
  float* sums;
  int columns;
  const std::uint32_t* held = nullptr;  ///< The four registers of A, in place of its descriptor
  std::uint64_t a = 0;
  std::uint64_t b;
  bool adds = true;
  bool transposed = false;  ///< B's rows in memory are summed, and not its channels.
  bool bfloat16 = false;
};

const char* wgmma(const Operands& lanes);
const char* fence(const Operands& lanes);
const char* commit(const Operands& lanes);
const char* wait(const Operands& lanes);  ///< Each operand is the int of groups that may remain.

/// For the thread that runs now. Copies that land after it are not published.
void publish();
void note_landing();

/// Writes to shared memory as TMA does, which products may read without a fence.
void land_published(int offset, std::span<const std::byte> bytes);

// For the scheduler.

void start_warpgroups();
void pass_barrier();
bool has_products_in_flight();

}  // namespace emulation
