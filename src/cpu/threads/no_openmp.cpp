// Without OpenMP, the calling thread runs each task that no executor takes.
#include "cpu/threads/openmp.hpp"

namespace latenta::cpu {

int openmp_threads() { return 0; }

void run_on_openmp(int threads, ThreadBody body, ThreadBody then) {
  for (const ThreadBody& each : {body, then}) {
    for (int thread = 0; each.call != nullptr && thread < threads; ++thread)
      each.call(each.self, thread);
  }
}

void hold_openmp(int /*threads*/, std::span<const Upcoming> /*weights*/, ThreadBody stages) {
  stages.call(stages.self, 0);
}

void announce_weights(const void* /*first*/) {}

}  // namespace latenta::cpu
