#include "cpu/probe.hpp"

#include "core/kernel_table.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu {

double run_multiply_adds(DType dtype, Index rounds, int threads) {
  const Probes& probes = *active_kernels().probes;
  std::atomic<double> flops{0};
  parallel(threads, [&](int /*thread*/) { flops += probes.multiply_add(dtype, rounds); });
  return flops;
}

void read_memory(const std::byte* data, Index bytes, int streams, int level, int threads) {
  const Probes& probes = *active_kernels().probes;
  const Index share = bytes / threads / 64 * 64;
  parallel_for(threads, threads, [&](Index part, int /*thread*/) {
    probes.read(data + part * share, share, streams, level);
  });
}

}  // namespace latenta::cpu
