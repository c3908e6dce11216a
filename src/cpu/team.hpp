// Threads come from OpenMP, so that latenta shares one pool with PyTorch. A call of several stages
// holds them in one parallel region, where a thread that waits fetches the next stage's weights.
#pragma once

#include <cstddef>
#include <span>

#include "core/index.hpp"
#include "latenta/tensor.hpp"

namespace latenta::cpu {

/// A function of the thread's number, by reference.
struct ThreadBody {
  template <typename Function>
  [[gnu::always_inline]] static ThreadBody of(const Function& function) {
    return {[](const void* self, int thread) { (*static_cast<const Function*>(self))(thread); },
            &function};
  }

  void (*call)(const void* self, int thread);
  const void* self;
};

/// Weights that a stage reads: `count` runs of `bytes`, `stride` apart, which threads share evenly.
struct Upcoming {
  const std::byte* first = nullptr;
  Index count = 0;
  Index stride = 0;
  Index bytes = 0;
};

/// Of a matrix [outputs, inputs] that is cut into runs of so many rows, of which `used` are read.
Upcoming upcoming(const TensorView& matrix, Index rows, Range used);

/// Runs `body` on up to `threads` threads: those that are held, if any are.
void run_on_threads(int threads, ThreadBody body);

/// Runs `stages` on this thread, and holds the others for its calls of `run_on_threads`. `weights`
/// are in the order in which it reads them. If threads are held already, it only runs `stages`.
void hold_threads(int threads, std::span<const Upcoming> weights, ThreadBody stages);

/// Says that the next call of `run_on_threads` reads the weights that start here.
void announce_weights(const void* first);

}  // namespace latenta::cpu
