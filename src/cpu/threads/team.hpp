// Threads come from the caller's executor, or else from OpenMP, whose pool latenta then shares with
// PyTorch. A call of several stages holds OpenMP's threads in one parallel region, where a thread
// that waits fetches the next stage's weights.
#pragma once

#include <cstddef>
#include <span>

#include "core/index.hpp"
#include "core/scoped_value.hpp"
#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta::cpu {

/// A function of the thread's number, by reference.
struct ThreadBody {
  template <typename Function>
  [[gnu::always_inline]] static ThreadBody of(const Function& function) {
    return {[](const void* self, int thread) { (*static_cast<const Function*>(self))(thread); },
            &function};
  }

  void (*call)(const void* self, int thread) = nullptr;
  const void* self = nullptr;
};

/// Weights that a stage reads: `count` runs of `bytes`, `stride` apart, which threads share evenly.
struct Upcoming {
  const std::byte* first = nullptr;
  Index count = 0;
  Index stride = 0;
  Index bytes = 0;
};

/// Describes a matrix [outputs, inputs] that is cut into equal runs of rows, of each of which
/// `used` are read.
Upcoming upcoming(const TensorView& matrix, Index rows, Range used);

/// Returns the threads of a call that states no number, or 0 in a build without OpenMP.
int openmp_threads();

/// While the result lives, this thread's calls of `run_on_threads` go to the context's executor.
[[nodiscard]] ScopedValue<const Executor*> use_executor_of(const Context& context);

/// Runs `body` for each thread number below `threads`, and after all of those, `then` if it is set.
/// The calls may overlap, or come one after another in any order.
void run_on_threads(int threads, ThreadBody body, ThreadBody then = {});

/// Runs `stages` on this thread, and holds OpenMP's other threads for its calls of
/// `run_on_threads`. `weights` are in the order in which it reads them. With an executor, or if
/// threads are held already, it only runs `stages`.
void hold_threads(int threads, std::span<const Upcoming> weights, ThreadBody stages);

/// Says that the next call of `run_on_threads` reads the weights that start here.
void announce_weights(const void* first);

}  // namespace latenta::cpu
