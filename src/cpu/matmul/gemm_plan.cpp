#include "cpu/matmul/gemm_plan.hpp"

#include <algorithm>
#include <numeric>

#include "latenta/project.hpp"

namespace latenta::cpu {
namespace {

bool is_even(Index tasks, Index threads) {
  return kEnoughTasks * ceil_div(tasks, threads) * threads <= (kEnoughTasks + 1) * tasks;
}

}  // namespace

GemmExtent extent_of(GemmExtent product, Weights weights) {
  product.widest = kTaskColumns;
  if (weights == Weights::kPacked) {
    product.unit = std::lcm(product.unit, kPackedColumns);
    if (product.tokens <= kStreamedTokens) product.widest = kPackedColumns;
  } else if (weights == Weights::kInPlace) {
    if (product.unit == 1) product.unit = 6;  // Rows of a register tile
    product.widest = 144;
  } else {
    if (product.unit == 1) product.unit = 64;
    if (product.tokens <= kFewTokens) product.widest = kWideTaskColumns;
  }
  return product;
}

GemmPlan::GemmPlan(const GemmExtent& extent, int threads, Index capacity) : extent_(extent) {
  if (extent.tokens == 0 || extent.heads == 0 || extent.columns == 0) return;
  const Index units = ceil_div(extent.columns, extent.unit);
  Index most_units = std::clamp<Index>(extent.widest / extent.unit, 1, units);
  const Index tallest =
      std::clamp<Index>(kTaskSums / sums_pitch(most_units * extent.unit), 1, kTaskTokens);
  height_ = ceil_div(extent.tokens, ceil_div(extent.tokens, tallest));
  down_ = ceil_div(extent.tokens, height_);

  const auto tasks_with = [&](Index each) { return extent.heads * down_ * ceil_div(units, each); };
  while (threads > 1 && most_units > 1 && tasks_with(most_units) < kEnoughTasks * threads &&
         (units % most_units != 0 || !is_even(tasks_with(most_units), threads))) {
    --most_units;
  }
  across_ = ceil_div(units, most_units);
  width_ = ceil_div(units, across_) * extent.unit;

  if (extent.slice == 0 || is_even(tasks(), threads)) return;
  slices_ = std::max<Index>(ceil_div(extent.depth, extent.slice), 1);
  if (tasks() * partial_sums() > capacity) slices_ = 1;
}

GemmTask GemmPlan::task(Index i) const {
  const Index first = i % slices_ * extent_.slice;
  const Index whole = i / slices_;
  const Index token = whole % down_ * height_;
  const Index column = whole / down_ % across_ * width_;
  return {.head = whole / down_ / across_,
          .tokens = {token, std::min(token + height_, extent_.tokens)},
          .columns = {column, std::min(column + width_, extent_.columns)},
          .depth = {first,
                    slices_ > 1 ? std::min(first + extent_.slice, extent_.depth) : extent_.depth}};
}

}  // namespace latenta::cpu
