// A layer's matrices, in the order in which a decode step reads them.
#pragma once

#include <array>
#include <initializer_list>

#include "cpu/threads/team.hpp"
#include "latenta/mla_preprocess.hpp"

namespace latenta::cpu {

struct StepWeights {
  /// Lists the matrices up to absorption. With `out`, it also lists those after attention.
  StepWeights(const MlaWeights& weights, Index rope_dim, const Projection* out);

  /// Lists whole matrices, and leaves out any that is null.
  StepWeights(std::initializer_list<const Projection*> projections);

  /// Holds the threads while `stages` run, unless the step is too small to need them.
  void hold_threads_for(Index tokens, int threads, ThreadBody stages) const;

 private:
  void add(const Upcoming& matrix);

  std::array<Upcoming, 12> matrices_{};
  std::size_t count_ = 0;
};

}  // namespace latenta::cpu
