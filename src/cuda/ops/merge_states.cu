#include <algorithm>
#include <bit>

#include "core/arena.hpp"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/gpu.hpp"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 256;

struct State {
  Strided out;
  Strided lse;
};

/// States travel as a kernel's arguments, which a graph records; a copy from the host it would not.
struct StateGroup {
  static constexpr int kMost = 16;
  State states[kMost];
  int count;
  State* table;  ///< In the workspace; null if there is only one group
};

__global__ void __launch_bounds__(kWarp)
    store_states_kernel(const __grid_constant__ StateGroup group) {
  if (thread_id() < group.count) group.table[thread_id()] = group.states[thread_id()];
}

/// Up to a warp of lanes share a row, each with eight columns at a time.
struct Merge {
  StateGroup all;
  State result;
  Strided sink;
  Index rows;
  int heads;
  int width;
  int row_lanes;
};

LATENTA_DEVICE float lse_of(const State& state, Index token, Index head) {
  const float lse = state.lse.number(token, head);
  return lse == kInfinity ? -kInfinity : lse;
}

LATENTA_DEVICE RowTotals merge_row(const Merge& m, const State* states, Index token, Index head) {
  RowTotals totals{-kInfinity, 0};
  for (int s = 0; s < m.all.count; ++s)
    totals.largest = fmaxf(totals.largest, lse_of(states[s], token, head));
  // The first lane always takes a turn, since it stores the LSE.
  for (int column = thread_id() % m.row_lanes * 8; column < greater(m.width, 1);
       column += m.row_lanes * 8) {
    Floats<8> sums{};
    totals.sum = 0;
#pragma unroll 2
    for (int s = 0; s < m.all.count; ++s) {
      const State& state = states[s];
      const float lse = lse_of(state, token, head);
      if (lse == -kInfinity) continue;
      const Floats<8> values =
          load_eight(state.out.dtype, state.out.at(token, head), column, m.width);
      const float weight = expf(lse - totals.largest);
      totals.sum += weight;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums.at[i] = fmaf(weight, values.at[i], sums.at[i]);
    }
    const float sunk = m.sink.present ? expf(m.sink.number(head) - totals.largest) : 0;
    const float inverse = 1 / (totals.sum + sunk);
#pragma unroll
    for (float& sum : sums.at) sum = normalised(sum, totals.sum, inverse);
    store_eight(m.result.out.dtype, m.result.out.at(token, head), column, m.width, sums);
  }
  return totals;
}

template <bool kTable>
__global__ void __launch_bounds__(kThreads, kLightResident<kThreads>)
    merge_states_kernel(const __grid_constant__ Merge m) {
  const Index row = Index{blockIdx.x} * (kThreads / m.row_lanes) + thread_id() / m.row_lanes;
  const Index token = row / m.heads;
  const Index head = row % m.heads;
  RowTotals totals{};
  if (row < m.rows) totals = merge_row(m, kTable ? m.all.table : m.all.states, token, head);
  // The result may be one of the states, whose LSE the row's other lanes may still be reading.
  sync_warp();
  if (row < m.rows && thread_id() % m.row_lanes == 0)
    m.result.lse.number(token, head) = totals.lse();
}

bool needs_table(const MergeStatesArgs& args) { return std::ssize(args.outs) > StateGroup::kMost; }

StateGroup group_from(const MergeStatesArgs& args, Index first) {
  StateGroup group{};
  group.count = static_cast<int>(std::min<Index>(StateGroup::kMost, std::ssize(args.outs) - first));
  for (int i = 0; i < group.count; ++i) {
    group.states[i] = {Strided(args.outs[first + i]), Strided(args.lses[first + i])};
  }
  return group;
}

void run(const MergeStatesArgs& args, const Launch& launch) {
  const Gpu gpu(launch);
  const Index width = args.out.shape[2];
  Merge merge{.all = group_from(args, 0),
              .result = {Strided(args.out), Strided(args.lse)},
              .sink = Strided(args.sink),
              .rows = args.lse.size(),
              .heads = static_cast<int>(args.out.shape[1]),
              .width = static_cast<int>(width),
              .row_lanes = static_cast<int>(std::bit_ceil(
                  static_cast<unsigned>(std::min<Index>(ceil_div(width, 8), kWarp))))};
  if (needs_table(args)) {
    merge.all.count = static_cast<int>(args.outs.size());
    merge.all.table = Arena(launch.workspace).take<State>(merge.all.count);
    for (Index first = 0; first < merge.all.count; first += StateGroup::kMost) {
      StateGroup group = group_from(args, first);
      group.table = merge.all.table + first;
      gpu.run(store_states_kernel, {1, kWarp}, group);
    }
  }
  gpu.run(needs_table(args) ? merge_states_kernel<true> : merge_states_kernel<false>,
          {ceil_div(merge.rows, kThreads / merge.row_lanes), kThreads}, merge);
}

std::size_t scratch_size(const MergeStatesArgs& args, const Launch& /*launch*/) {
  Arena arena;
  arena.take<State>(std::ssize(args.outs));
  return needs_table(args) ? arena.workspace_size() : 0;
}

}  // namespace

constinit const Kernel<MergeStatesArgs> kMergeStates{run, scratch_size};

}  // namespace latenta::cuda
