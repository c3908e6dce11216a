// Joins the splits of a row. Each lane takes eight columns. If few lanes share out the columns, the
// others share out the splits, so that even a single sequence keeps many loads in flight.
#pragma once

#include "cuda/attention/attention.cuh"

namespace latenta::cuda {

/// A warp merges `8 * a.merging_lanes` columns of one of a sequence's rows.
LATENTA_DEVICE void merge_columns(const Attention& a, const SequencePlan& plan, int row,
                                  int first_column) {
  const int lanes = a.merging_lanes;
  const auto partial = [&](int split) {
    return plan.before.partial_rows + Index{split} * plan.tokens * a.heads + row;
  };
  RowTotals totals{-kInfinity, 0};
  for (int split = lane_id(); split < plan.splits; split += kWarp) {
    totals.largest = fmaxf(totals.largest, a.partial_totals[partial(split)].largest);
  }
  totals.largest = max_of_lanes(totals.largest);

  const int column = first_column + lane_id() % lanes * 8;
  const int together = kWarp / lanes;
  Floats<8> sums{};
#pragma unroll 4
  for (int split = lane_id() / lanes; split < plan.splits; split += together) {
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
  for (int mask = lanes; mask < kWarp; mask *= 2) {
    totals.sum += shuffle_xor(totals.sum, mask);
#pragma unroll
    for (float& sum : sums.at) sum += shuffle_xor(sum, mask);
  }

  if (lane_id() >= lanes) return;
  const int token = plan.first_token + row / a.heads;
  const int head = row % a.heads;
  const float inverse = 1 / (totals.sum + sink_weight(a, head, totals));
#pragma unroll
  for (float& sum : sums.at) sum = normalised(sum, totals.sum, inverse);
  store_eight(a.out.dtype, a.out.at(token, head), column, a.value_width, sums);
  if (column == 0) store_totals(a, token, head, totals);
}

}  // namespace latenta::cuda
