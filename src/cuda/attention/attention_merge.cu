// Joins the splits of each row. A warp takes 32 columns of a row; its lanes take eight columns
// each, of every eighth split, so that even a single sequence keeps many loads in flight.
#include <algorithm>

#include "cuda/attention/attention_tasks.cuh"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kColumnLanes = 4;
constexpr int kColumns = 8 * kColumnLanes;

LATENTA_DEVICE void merge_columns(const Attention& a, Index merged_row, int first_column) {
  const SequencePlan plan = a.plans[owner_of<&Counts::merged_rows>(a, merged_row)];
  const auto row = static_cast<int>(merged_row - plan.before.merged_rows);
  const auto partial = [&](int split) {
    return plan.before.partial_rows + Index{split} * plan.tokens * a.heads + row;
  };
  RowTotals totals{-kInfinity, 0};
  for (int split = lane_id(); split < plan.splits; split += kWarp) {
    totals.largest = fmaxf(totals.largest, a.partial_totals[partial(split)].largest);
  }
  totals.largest = max_of_lanes(totals.largest);

  const int column = first_column + lane_id() % kColumnLanes * 8;
  Floats<8> sums{};
#pragma unroll 4
  for (int split = lane_id() / kColumnLanes; split < plan.splits; split += kWarp / kColumnLanes) {
    const RowTotals part = a.partial_totals[partial(split)];
    const float weight = part.sum * fast_exp2((part.largest - shift_for(totals.largest)) * kLog2E);
    totals.sum += weight;
    if (column >= a.value_width) continue;
    // The pitch holds whole vectors; what lies past the width is never stored.
    const Floats<8> values = *reinterpret_cast<const Floats<8>*>(
        a.partial_outs + partial(split) * a.partial_pitch + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.at[i] = fmaf(weight, values.at[i], sums.at[i]);
  }
#pragma unroll
  for (int mask = kColumnLanes; mask < kWarp; mask *= 2) {
    totals.sum += shuffle_xor(totals.sum, mask);
#pragma unroll
    for (float& sum : sums.at) sum += shuffle_xor(sum, mask);
  }

  if (lane_id() >= kColumnLanes) return;
  const int token = plan.first_token + row / a.heads;
  const int head = row % a.heads;
  const float inverse = 1 / (totals.sum + sink_weight(a, head, totals));
#pragma unroll
  for (float& sum : sums.at) sum = normalised(sum, totals.sum, inverse);
  store_eight(a.out.dtype, a.out.at(token, head), column, a.value_width, sums);
  if (column == 0) store_totals(a, token, head, totals);
}

__global__ void __launch_bounds__(kThreads, kLightResident<kThreads>)
    merge_kernel(const __grid_constant__ Attention a) {
  const int across = greater(parts_of(a.value_width, kColumns), 1);
  const Index items = a.header->total.merged_rows * across;
  for (Index item = grid_warp(); item < items; item += Index{gridDim.x} * (kThreads / kWarp)) {
    merge_columns(a, item / across, static_cast<int>(item % across) * kColumns);
  }
}

}  // namespace

void run_merge(const Gpu& gpu, const Attention& attention) {
  const Index rows = std::min(Index{attention.tokens} * attention.heads, attention.partial_rows);
  const Index warps = rows * std::max<Index>(ceil_div(attention.value_width, kColumns), 1);
  const Index blocks =
      std::min(ceil_div(warps, kThreads / kWarp), Index{4} * gpu.limits().multiprocessors);
  gpu.run(merge_kernel, {blocks, kThreads}, attention);
}

}  // namespace latenta::cuda
