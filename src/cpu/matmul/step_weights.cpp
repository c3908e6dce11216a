#include "cpu/matmul/step_weights.hpp"

#include "cpu/threads/parallel.hpp"

namespace latenta::cpu {

StepWeights::StepWeights(const MlaWeights& weights, Index rope_dim, const Projection* out) {
  const auto add_whole = [&](const Projection& projection, Index rows) {
    add(upcoming(projection.weight, rows, {0, rows}));
  };
  const Index query = weights.q_up.weight.shape[0] / weights.heads;
  const Index both = weights.kv_up.weight.shape[0] / weights.heads;
  if (weights.q_down) {
    add_whole(*weights.q_down, kPackedColumns);
    add_whole(weights.kv_down, kPackedColumns);
    add_whole(weights.q_up, query);
  } else {
    add_whole(weights.q_up, query);
    add_whole(weights.kv_down, kPackedColumns);
  }
  add(upcoming(weights.kv_up.weight, both, {0, query - rope_dim}));
  if (out == nullptr) return;
  add(upcoming(weights.kv_up.weight, both, {query - rope_dim, both}));
  add_whole(*out, kPackedColumns);
}

StepWeights::StepWeights(std::initializer_list<const Projection*> projections) {
  for (const Projection* each : projections) {
    if (each != nullptr) add(upcoming(each->weight, kPackedColumns, {0, kPackedColumns}));
  }
}

void StepWeights::add(const Upcoming& matrix) {
  if (matrix.count * matrix.bytes > 0) matrices_.at(count_++) = matrix;
}

void StepWeights::hold_threads_for(Index tokens, int threads, ThreadBody stages) const {
  double work = 0;
  for (const Upcoming& matrix : matrices_)
    work += static_cast<double>(tokens) * static_cast<double>(matrix.count * matrix.bytes);
  hold_threads(threads_for(work / 8, threads), std::span(matrices_).first(count_), stages);
}

}  // namespace latenta::cpu
