#include <algorithm>
#include <utility>

#include "core/matmul.hpp"
#include "format/cache.hpp"
#include "samples/samples.hpp"

namespace latenta {
namespace {

/// More than one block of an fp8 weight's scales, and more than one tile.
constexpr Index kSampleColumns = 144;

Index product_rows(const Sample& s) { return s.extent().rows + 3; }

/// cuBLAS takes only products of one head.
Index heads_like(Sample& s, Index real_heads) { return s.note(real_heads == 1) ? 1 : 2; }

/// [heads, depth, kSampleColumns], dense along the axis that kernels take `real` to be.
TensorView matrices_like(const TensorView& real, Sample& s, Index heads) {
  const Index depth = s.extent().depth;
  if (!s.note(Matmul{{}, real}.dense_along_k()))
    return s.values(real.dtype, {heads, depth, kSampleColumns}, -3);
  return s.values(real.dtype, {heads, kSampleColumns, depth}, -3).transpose(1, 2);
}

Projection projection_like(const Projection& real, Sample& s, Index outputs, Index inputs,
                           bool row_major) {
  const DType dtype = real.weight.dtype;
  Projection projection{
      .weight = s.note(row_major) ? s.values(dtype, {outputs, inputs}, -3)
                                  : s.values(dtype, {inputs, outputs}, -3).transpose(0, 1),
      .bias = s.values(real.bias, {outputs}),
      .input_scale = s.scales(real.input_scale, {1}, -5),
      .input_offset = s.values(real.input_offset, {1}, 3),
      .int_bias =
          s.indices(real.int_bias, {outputs}, [](Index i) { return i * 997 % 9001 - 4500; }),
      .packed = s.note(real.packed),
      .weight_only = s.note(real.weight_only)};
  const int power = real.input_scale ? -15 : -9;
  projection.scale =
      s.note(real.scale && real.scale->rank == 2)
          ? s.scales({ceil_div(outputs, kWeightBlock), ceil_div(inputs, kWeightBlock)}, power)
          : s.scales(real.scale, {outputs}, power);
  return projection;
}

/// For x . weight^T, of which each head has `real_columns`.
Projection forward_like(const Projection& real, Sample& s, Index outputs, Index inputs,
                        Index real_columns) {
  return projection_like(real, s, outputs, inputs,
                         real.packed || (real.weight.strides[0] != 1 && real_columns > 1));
}

Projection forward_like(const Projection& real, Sample& s, Index outputs, Index inputs) {
  return forward_like(real, s, outputs, inputs, real.weight.shape[0]);
}

/// For x . weight.
Projection transposed_like(const Projection& real, Sample& s, Index outputs, Index inputs) {
  return projection_like(real, s, outputs, inputs,
                         real.weight.strides[1] == 1 || real.weight.shape[1] <= 1);
}

RmsNorm norm_like(const RmsNorm& real, Sample& s, Index width) {
  return {s.values(real.weight.dtype, {width}), s.values(real.bias, {width}, -2)};
}

/// The bytes of a real format would differ wherever a sum's last bit changes a code. So a cache of
/// parts is sampled in float32 parts, and mla_preprocess has write_cache check the real format.
SampledCache cache_to_fill(const LatentCache& real, Sample& s, Index pages) {
  constexpr Index kHalf = 80;
  constexpr Index kRope = 16;
  const Cache given(real);
  if (given.reader != Reader::kParts) return sample_cache(real, s, pages, 2 * kHalf, kRope, true);
  const Index rope = s.note(given.rope_dim > 0) ? kRope : 0;
  const TensorView floats = s.result(DType::kFloat32, {pages, kSamplePage, 2 * kHalf + rope});
  const Index pitch = 4 * floats.shape[2];
  RowPartList parts{{kHalf, DType::kFloat32, {0, pitch, 0}},
                    {kHalf, DType::kFloat32, {0, pitch, 4 * kHalf}}};
  if (rope > 0) {
    parts.push_back({.width = rope,
                     .storage = DType::kFloat32,
                     .codes = {0, pitch, 8 * kHalf},
                     .is_rope = true});
  }
  return {{.latent = TensorView::dense(floats.data, DType::kUInt8, {pages, kSamplePage, pitch}),
           .rope = s.values(given.format.dtype, {pages, kSamplePage, 0}),
           .parts = parts},
          2 * kHalf,
          rope};
}

}  // namespace

BmmTransposeArgs sample_of(const BmmTransposeArgs& real, Sample& s) {
  const Index heads = heads_like(s, real.a.shape[1]);
  return {.a = s.values(real.a.dtype, {product_rows(s), heads, s.extent().depth}),
          .b = matrices_like(real.b, s, heads),
          .bias = s.values(real.bias, {heads, kSampleColumns}),
          .out = s.result(real.out.dtype, {product_rows(s), heads, kSampleColumns})};
}

BmmTransposeFp8Args sample_of(const BmmTransposeFp8Args& real, Sample& s) {
  const Index heads = heads_like(s, real.a.shape[1]);
  // Kernels differ for groups that are multiples of 128, of 64, and of neither.
  const Index group = matmul_of(real).a_group;
  const BmmTransposeFp8Args args{
      .a = s.values(real.a.dtype, {product_rows(s), heads, s.extent().depth}),
      .b = matrices_like(real.b, s, heads),
      .b_scale = s.scales({s.note(real.b_scale.shape[0] > 1) ? heads : 1}, -9),
      .group_size = s.note<Index>(group % 128 == 0  ? 128
                                  : group % 64 == 0 ? 64
                                                    : 48),
      .out = s.result(real.out.dtype, {product_rows(s), heads, kSampleColumns}),
      .bias = s.values(real.bias, {heads, kSampleColumns}),
      .round_to_bias = s.note(real.round_to_bias),
      .weight_only = s.note(real.weight_only)};
  if (args.round_to_bias && args.bias) s.allow(2 * error_bound(args.bias->dtype));
  return args;
}

ProjectArgs sample_of(const ProjectArgs& real, Sample& s) {
  const Index heads = heads_like(s, real.x.shape[1]);
  const Index depth = s.extent().depth;
  const bool packed = real.projection.packed;
  const Index columns = packed ? 3 * kPackedColumns : kSampleColumns;
  ProjectArgs args{.x = s.values(real.x.dtype, {product_rows(s), heads, depth}),
                   .out = s.result(real.out.dtype, {product_rows(s), heads, columns})};
  const Index first = real.head_rows && !packed ? 16 : 0;
  if (s.has(real.head_rows) && real.head_rows)
    args.head_rows = {first, s.note(real.head_rows->transposed)};
  args.projection =
      args.head_rows && args.head_rows->transposed
          ? transposed_like(real.projection, s, heads * (first + depth), columns)
          : forward_like(real.projection, s, heads * (first + columns), depth, real.out.shape[2]);
  return args;
}

MlaPreprocessArgs sample_of(const MlaPreprocessArgs& real, Sample& s) {
  constexpr Index kNope = 80;
  constexpr Index kValues = 16;
  constexpr Index kRank = 144;
  constexpr Index kPositions = 7;
  const MlaWeights& given = real.weights;
  const DType dtype = real.hidden.dtype;
  const Index tokens = product_rows(s);
  const Index heads = heads_like(s, given.heads);
  const Index depth = s.extent().depth;
  const Index pages = ceil_div(tokens, kSamplePage);
  const auto [cache, latent, rope] = cache_to_fill(real.cache, s, pages);

  MlaWeights weights{.heads = heads, .pairing = s.note(given.pairing), .latent_scale = 0.75F};
  if (s.has(given.q_down) && given.q_down && given.q_norm) {
    weights.q_down = forward_like(*given.q_down, s, kRank, depth);
    weights.q_norm = norm_like(*given.q_norm, s, kRank);
  }
  weights.q_up = forward_like(given.q_up, s, heads * (kNope + rope), given.q_down ? kRank : depth);
  weights.kv_down = forward_like(given.kv_down, s, latent + rope, depth);
  weights.kv_norm = norm_like(given.kv_norm, s, latent);
  weights.kv_up = transposed_like(given.kv_up, s, heads * (kNope + kValues), latent);

  // A difference in the last place of a stage's result can move the next stage's input by a step.
  s.allow(std::max(3 * error_bound(dtype), 2e-4));
  if (given.q_down && quantiser_of(given.q_up)) s.allow(0.025);
  const bool absorb = s.note(real.absorb);
  const bool per_channel = s.note(real.per_channel);
  const auto slot = [&](Index t) { return t == 1 ? -1 : tokens - 1 - t; };
  return {.hidden = s.values(dtype, {tokens, depth}),
          .weights = weights,
          .cos_sin = s.values(real.cos_sin, {kPositions, per_channel ? 2 * rope : rope}),
          .positions = s.indices(real.positions, {tokens}, [](Index t) { return t % kPositions; }),
          .cache = cache,
          .slots = s.indices(real.slots.dtype, {tokens}, slot),
          .query_scale = s.scales(real.query_scale, {tokens}, 1),
          .absorb = absorb,
          .q = s.result(real.q.dtype, {tokens, heads, absorb ? latent : kNope}),
          .q_rope = s.result(dtype, {tokens, heads, rope}),
          .q_inner = s.result(real.q_inner, {tokens, kRank}),
          .q_factors = s.scales(real.q_factors, {heads}, 6),
          .per_channel = per_channel,
          .ascend_rounding = s.note(real.ascend_rounding)};
}

SampledDecodeStep sample_of(const DecodeStepCall& real, Sample& s) {
  constexpr Index kFirst = 16;
  SampledAttention attention = sample_of(real.attention, s);
  const Index tokens = attention.out.shape[0];
  const Index heads = attention.out.shape[1];
  const Index width = attention.out.shape[2];
  const ProjectArgs values{
      .x = attention.out,
      .projection = forward_like(real.values.projection, s, heads * (kFirst + kSampleColumns),
                                 width, real.values.out.shape[2]),
      .head_rows = HeadRows{kFirst},
      .out = s.result(real.values.out.dtype, {tokens, heads, kSampleColumns})};
  SampledDecodeStep step{{sample_of(real.preprocess, s), attention, values}, {}};
  step.all_segments = std::move(attention.all_segments);
  return step;
}

}  // namespace latenta
