#include "cpu/threads/team.hpp"

#include "cpu/threads/openmp.hpp"

namespace latenta::cpu {
namespace {

/// This is set only while the thread is within an operator whose context has an executor.
// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables)
thread_local const Executor* executor = nullptr;

}  // namespace

Upcoming upcoming(const TensorView& matrix, Index rows, Range used) {
  if (matrix.size() == 0 || rows == 0 || matrix.strides[0] != matrix.shape[1]) return {};
  const Index row = matrix.shape[1] * size_of(matrix.dtype);
  return {matrix.at(used.begin), matrix.shape[0] / rows, rows * row, used.size() * row};
}

ScopedValue<const Executor*> use_executor_of(const Context& context) {
  return {executor, context.executor ? &context.executor : nullptr};
}

void run_on_threads(int threads, ThreadBody body, ThreadBody then) {
  if (executor == nullptr) return run_on_openmp(threads, body, then);
  for (const ThreadBody& each : {body, then}) {
    if (each.call != nullptr)
      (*executor)(threads, [&each](int thread) { each.call(each.self, thread); });
  }
}

void hold_threads(int threads, std::span<const Upcoming> weights, ThreadBody stages) {
  if (executor != nullptr || threads == 1) return stages.call(stages.self, 0);
  hold_openmp(threads, weights, stages);
}

}  // namespace latenta::cpu
