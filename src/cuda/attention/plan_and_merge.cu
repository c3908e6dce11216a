// The launches before and after the one that attends.
#include <algorithm>

#include "cuda/attention/attention_merge.cuh"
#include "cuda/attention/attention_plan.cuh"
#include "cuda/attention/attention_tasks.cuh"

namespace latenta::cuda {
namespace {

constexpr int kPlanThreads = 512;
constexpr int kMergeThreads = 256;

__global__ void __launch_bounds__(kPlanThreads, 1)
    plan_kernel(const __grid_constant__ Attention a) {
  planning::plan<kPlanThreads>(a);
}

__global__ void __launch_bounds__(kMergeThreads, kLightResident<kMergeThreads>)
    merge_kernel(const __grid_constant__ Attention a) {
  const int across = greater(parts_of(a.value_width, 8 * a.merging_lanes), 1);
  const Index items = a.header->total.merged_rows * across;
  for (Index item = grid_warp(); item < items; item += Index{gridDim.x} * (kMergeThreads / kWarp)) {
    const Index row = item / across;
    const SequencePlan plan = a.plans[owner_of<&Counts::merged_rows>(a, row)];
    merge_columns(a, plan, static_cast<int>(row - plan.before.merged_rows),
                  static_cast<int>(item % across) * 8 * a.merging_lanes);
  }
}

}  // namespace

void run_plan(const Gpu& gpu, const Attention& attention) {
  constexpr int kBytes = sizeof(planning::Shared<kPlanThreads>);
  static_assert(kBytes <= kSharedWithoutAsking);
  gpu.run(plan_kernel, {1, kPlanThreads, kBytes}, attention);
}

int merging_lanes(const Attention& attention, Index rows, Index warps) {
  // This choice orders the sum, so with batch invariance it must not depend on the batch.
  int lanes = 4;
  while (!attention.batch_invariant && lanes < kWarp &&
         rows * ceil_div(attention.value_width, Index{16} * lanes) >= warps)
    lanes *= 2;
  return decide(Decision::kOther, lanes);
}

void run_merge(const Gpu& gpu, const Attention& attention) {
  constexpr int kWarps = kMergeThreads / kWarp;
  const Index rows = std::min(Index{attention.tokens} * attention.heads, attention.partial_rows);
  const Index most = Index{kLightResident<kMergeThreads>} * gpu.limits().multiprocessors;
  const Index warps =
      rows *
      std::max<Index>(ceil_div(attention.value_width, Index{8} * attention.merging_lanes), 1);
  gpu.run(merge_kernel, {std::min(ceil_div(warps, kWarps), most), kMergeThreads}, attention);
}

}  // namespace latenta::cuda
