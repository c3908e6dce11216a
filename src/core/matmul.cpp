#include "core/matmul.hpp"

#include <algorithm>

#include "core/arena.hpp"

namespace latenta {
namespace {

/// A block that no matrix outgrows on a GPU; along its axis, the grid has stride 0.
constexpr Index kWhole = Index{1} << 30;

TensorView as_column(const TensorView& scales) {
  TensorView grid = scales;
  grid.rank = 2;
  grid.shape[1] = 1;
  grid.strides[1] = 0;
  if (grid.shape[0] == 1) grid.strides[0] = 0;
  return grid;
}

}  // namespace

QuantisedRows QuantisedRows::fitted_to(const TensorView& input) const {
  return {values.narrow(0, 0, input.shape[0]), scales.narrow(0, 0, input.shape[0])};
}

QuantisedRows take_quantised_rows(Arena& arena, Index tokens, const Projection& projection,
                                  bool through_float16) {
  if (!quantiser_of(projection)) return {};
  const Index inputs = projection.weight.shape[1];
  const Index pitch = round_up(inputs, kCacheLine);
  QuantisedRows rows{
      TensorView::dense(arena.take<std::byte>(tokens * pitch), DType::kInt8, {tokens, pitch}),
      TensorView::dense(arena.take<float>(tokens), DType::kFloat32, {tokens}), through_float16};
  rows.values.shape[1] = inputs;
  return rows;
}

std::optional<RowQuantiser> quantiser_of(const Projection& projection) {
  if (projection.weight.dtype != DType::kInt8 || projection.weight_only) return std::nullopt;
  return RowQuantiser{projection.input_scale, projection.input_offset};
}

Matmul matmul_of(const TensorView& input, const Projection& projection,
                 const QuantisedRows& quantised) {
  Matmul matmul = matmul_of(input.split(1, 1), projection, {}, projection.weight.shape[0]);
  if (projection.bias) matmul.bias = projection.bias->split(0, 1);
  if (projection.scale && quantiser_of(projection)) {
    const QuantisedRows rows = quantised.fitted_to(input);
    matmul.a = rows.values.split(1, 1);
    matmul.b_scales.reset();
    matmul.integers = {rows.scales, *projection.scale, projection.int_bias};
  }
  return matmul;
}

Matmul matmul_of(const TensorView& x, const Projection& projection, HeadRows rows, Index count) {
  const TensorView by_head = projection.weight.split(0, x.shape[1]);
  const TensorView used = by_head.narrow(1, rows.first, count);
  Matmul matmul{.a = x, .b = rows.transposed ? used : used.transpose(1, 2)};
  matmul.packed = projection.packed;
  if (projection.scale) {
    const bool blocks = projection.scale->rank == 2;
    matmul.b_scales = {.grid = blocks ? *projection.scale : as_column(*projection.scale),
                       .block_rows = blocks ? kWeightBlock : 1,
                       .block_columns = blocks ? kWeightBlock : kWhole,
                       .first_row = rows.first,
                       .head_rows = by_head.shape[1],
                       .rows_along_k = rows.transposed};
  }
  return matmul;
}

Matmul matmul_of(const BmmTransposeArgs& args) {
  return {.a = args.a, .b = args.b, .bias = args.bias, .packed = args.packed};
}

Matmul matmul_of(const BmmTransposeFp8Args& args) {
  const Index columns = std::max<Index>(args.b.shape[2], 1);
  const Index group = std::min(args.group_size, round_up(args.a.shape[2] + 1, kWeightBlock));
  return {.a = args.a,
          .b = args.b,
          .bias = args.bias,
          .b_scales = BlockScales{.grid = as_column(args.b_scale),
                                  .block_rows = columns,
                                  .block_columns = kWhole,
                                  .first_row = 0,
                                  .head_rows = columns,
                                  .rows_along_k = false},
          .a_group = args.weight_only ? 0 : group,
          .round_to_bias = args.round_to_bias && args.bias};
}

}  // namespace latenta
