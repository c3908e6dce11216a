// One step of a matrix product, by the kernel that its path names.
#pragma once

#include "cpu/matmul/gemm_path.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// One pass over a stretch of k, for a task's tokens and columns.
struct GemmStep : GemmTask {
  const GemmPath* path = nullptr;  ///< Null if there is no step
  bool accumulate = false;         ///< It adds to the sums of the task's earlier steps

  [[nodiscard]] const Gemm& gemm() const { return *path->gemm; }
};

class StepMultiplier {
 public:
  explicit StepMultiplier(const GemmTiles& tiles) : tiles_(tiles) {}

  /// Leaves the sums in the tiles, and prefetches what `next` starts with.
  void multiply_step(const GemmStep& step, const GemmStep& next);

 private:
  void multiply_panels(const GemmStep& step, const GemmStep& next);
  void multiply_tiles(const GemmStep& step, const GemmStep& next);
  /// The activations in the tiles start `skipped` values before the step.
  void multiply_columns(const GemmStep& step, Index skipped, Prefetcher& ahead) const;
  void multiply_in_place(const GemmStep& step, const GemmStep& next);
  void multiply_in_streams(const GemmStep& step, const GemmStep& next) const;
  void multiply_scaled_in_place(const GemmStep& step, const GemmStep& next);

  template <Index kTogether, typename Multiply>
  void stream_weights(const GemmStep& step, const GemmStep& next, Index work, const Multiply& dots);
  void add_transposed(const GemmStep& step, Range tokens, Range columns) const;

  void prefetch_start_of(const GemmStep& step, const GemmStep& before);
  [[nodiscard]] Source weights_of(const GemmStep& step, Range columns) const;

  /// Says whether the step's activations are still to be loaded. If so, the caller must load them.
  bool needs_activations(const GemmStep& step);
  void load_activations(const GemmStep& step, Index pitch, Prefetcher& ahead) const;

  GemmTiles tiles_;
  GemmStep loaded_;  ///< `tiles_.a` holds the activations of this step.
  PrefetchList prefetch_;
};

}  // namespace latenta::cpu::LATENTA_ISA
