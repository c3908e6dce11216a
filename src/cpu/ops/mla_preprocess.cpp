#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/load/part_rows.hpp"
#include "cpu/load/quantise.hpp"
#include "cpu/load/rows.hpp"
#include "cpu/load/slots.hpp"
#include "cpu/matmul/gemm.hpp"
#include "cpu/matmul/step_weights.hpp"
#include "cpu/ops/kernels.hpp"
#include "cpu/ops/rope.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Tokens that go through all stages together; it bounds the scratch memory.
constexpr Index kStageTokens = 512;

struct Widths {
  explicit Widths(const MlaPreprocessArgs& args)
      : heads(args.weights.heads),
        inner(args.q_inner ? args.q_inner->shape[1] : 0),
        latent(args.weights.kv_norm.weight.shape[0]),
        rope(args.q_rope.shape[2]),
        nope(args.weights.q_up.weight.shape[0] / heads - rope) {}

  Index heads, inner, latent, rope, nope;
};

using FloatRotation = Rotation<DType::kFloat32>;

/// A thread's rows of floats.
struct RowScratch {
  RowScratch(Arena& arena, const Widths& widths)
      : cos(arena.take<float>(FloatRotation::room_for(widths.rope) + kLanes)),
        sin(arena.take<float>(FloatRotation::room_for(widths.rope) + kLanes)),
        rotated(arena.take<float>(widths.rope + kLanes)),
        normed(arena.take<float>(std::max(widths.inner, widths.latent))),
        key_rope(arena.take<std::byte>(4 * widths.rope)) {}

  float* cos;
  float* sin;
  float* rotated;
  float* normed;
  std::byte* key_rope;
};

/// [tokens, heads, width], with room to read a whole vector from its last value.
TensorView take_tensor(Arena& arena, DType dtype, Index tokens, Index heads, Index width) {
  const auto* data = arena.take<std::byte>((tokens * heads * width + kLanes) * size_of(dtype));
  return TensorView::dense(data, dtype, {tokens, heads, width});
}

/// Those of the three projections of the tokens.
struct ProjectionStrips {
  explicit ProjectionStrips(const MlaWeights& weights)
      : q_down(weights.q_down ? strips_of(weights.q_down->weight, 2) : WeightStrips{}),
        q_up(strips_of(weights.q_up.weight, 2)),
        kv_down(strips_of(weights.kv_down.weight, 2)) {}

  WeightStrips q_down, q_up, kv_down;
};

GemmShape gemm_shape_of(const MlaWeights& weights, const ProjectionStrips& strips, Index tokens) {
  GemmShape shape{.tokens = tokens,
                  .weights = 0,
                  .column_unit = std::max<Index>(weights.q_up.weight.shape[0] / weights.heads, 1),
                  .strips = strips.q_down.run + strips.q_up.run + strips.kv_down.run > 0};
  for (const Projection* part : {weights.q_down ? &*weights.q_down : nullptr, &weights.q_up,
                                 &weights.kv_down, &weights.kv_up}) {
    if (part == nullptr) continue;
    shape.weights += part->weight.size();
    shape.packed = shape.packed || part->packed;
  }
  return shape;
}

struct StageScratch {
  StageScratch(Arena& arena, const MlaPreprocessArgs& args, const MlaWeights& given, int threads)
      : widths(args),
        strips(given),
        tokens(std::min(kStageTokens, args.hidden.shape[0])),
        c_q(take_tensor(arena, DType::kFloat32, tokens, 1, widths.inner)),
        c_kv(take_tensor(arena, DType::kFloat32, tokens, 1, widths.latent + widths.rope)),
        q_nope(take_tensor(arena, args.hidden.dtype, args.absorb ? tokens : 0, widths.heads,
                           widths.nope)),
        for_q_down(take_quantised_rows(arena, tokens, args.weights.q_down.value_or(Projection{}),
                                       args.ascend_rounding)),
        for_q_up(take_quantised_rows(arena, tokens, args.weights.q_up, args.ascend_rounding)),
        for_kv_down(take_quantised_rows(arena, tokens, args.weights.kv_down, args.ascend_rounding)),
        rows(arena, threads, widths),
        gemm(arena, threads, gemm_shape_of(args.weights, strips, tokens)) {}

  Widths widths;
  ProjectionStrips strips;
  Index tokens;
  TensorView c_q;
  TensorView c_kv;
  TensorView q_nope;
  QuantisedRows for_q_down;
  QuantisedRows for_q_up;
  QuantisedRows for_kv_down;
  Repeated<RowScratch, Widths> rows;
  GemmScratch gemm;
};

float* floats_at(const TensorView& tensor, Index token) {
  return reinterpret_cast<float*>(tensor.at(token));
}

void rms_norm(const RmsNorm& norm, const float* source, Index width, float* target) {
  Vec squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec values = load_first<Vec>(source + i, (width - i) * 4);
    squares = fma(values, values, squares);
  }
  const float inverse = 1 / std::sqrt(sum_of_lanes(squares) / static_cast<float>(width) + norm.eps);
  load_row(norm.weight.dtype, norm.weight.at(0), width, target);
  for (Index i = 0; i < width; i += kLanes) {
    store(target + i, load(source + i) * inverse * load(target + i));
  }
  if (norm.bias) add_row(norm.bias->dtype, norm.bias->at(0), width, 1, target);
}

/// Rounds absorbed queries as a plain result would be, and then to int8.
class CodeSink final : public GemmSink {
 public:
  CodeSink(const MlaPreprocessArgs& args, const TensorView& factors, const TensorView& out)
      : args_(args), factors_(factors), out_(out) {}

  void take(const GemmRow& row) const override {
    round_row(args_.hidden.dtype, row.columns.size(), row.sums);
    store_int8_row(row.sums, row.columns.size(), read<float>(factors_.at(row.head)),
                   args_.ascend_rounding, out_.at(row.token, row.head, row.columns.begin));
  }

 private:
  const MlaPreprocessArgs& args_;
  const TensorView& factors_;
  TensorView out_;
};

/// The stages for one stretch of tokens. As a sink, it takes the projected queries.
class Stages final : public GemmSink {
 public:
  Stages(const MlaPreprocessArgs& args, const StageScratch& scratch, Range tokens, int threads)
      : args_(args),
        scratch_(scratch),
        widths_(scratch.widths),
        tokens_(tokens),
        threads_(threads),
        q_nope_(args.absorb ? scratch.q_nope.narrow(0, 0, tokens.size()) : stretch(args.q)) {}

  void run() const {
    const MlaWeights& weights = args_.weights;
    const TensorView hidden = stretch(args_.hidden);
    const Index head_width = widths_.nope + widths_.rope;
    const StoreSink to_c_q(scratch_.c_q);
    const StoreSink to_c_kv(scratch_.c_kv);
    const ProjectionStrips& strips = scratch_.strips;
    const Gemm kv_down =
        project(hidden, weights.kv_down, strips.kv_down, scratch_.for_kv_down, to_c_kv);
    if (weights.q_down && weights.q_norm && args_.q_inner) {
      const TensorView q_inner = stretch(*args_.q_inner);
      scratch_.gemm.run(std::array{
          project(hidden, *weights.q_down, strips.q_down, scratch_.for_q_down, to_c_q), kv_down});
      normalise_queries(*weights.q_norm, q_inner);
      TensorView input = q_inner;
      if (keeps_inner_exact())
        input =
            TensorView::dense(scratch_.c_q.data, DType::kFloat32, {tokens_.size(), widths_.inner});
      scratch_.gemm.run(std::array{
          project(input, weights.q_up, strips.q_up, scratch_.for_q_up, *this, head_width)});
    } else {
      scratch_.gemm.run(std::array{
          project(hidden, weights.q_up, strips.q_up, scratch_.for_q_up, *this, head_width),
          kv_down});
    }
    write_keys();
    if (args_.absorb) absorb_queries();
  }

  void take(const GemmRow& row) const override {
    const Index token = tokens_.begin + row.token;
    const Index head_width = widths_.nope + widths_.rope;
    const float scale = args_.query_scale ? read<float>(args_.query_scale->at(token)) : 1;
    const RowScratch rows = scratch_.rows[row.thread];
    const std::optional<FloatRotation> rotation = rotation_of(token, rows);
    float* query = row.sums;
    for (Index head = row.columns.begin / head_width; head * head_width < row.columns.end; ++head) {
      store_row(query, widths_.nope, scale, q_nope_.dtype, q_nope_.at(row.token, head));
      store_rope(query + widths_.nope, rotation, rows, scale, args_.q_rope.dtype,
                 args_.q_rope.at(token, head));
      query += head_width;
    }
  }

  void expect(Range tokens, Index /*head*/, Range columns, PrefetchList& list) const override {
    const Index head_width = widths_.nope + widths_.rope;
    const Range heads{columns.begin / head_width, columns.end / head_width};
    for (const TensorView& part : {q_nope_, stretch(args_.q_rope)}) {
      for (Index head = heads.begin; head < heads.end; ++head)
        StoreSink(part).expect(tokens, head, {0, part.shape[2]}, list);
    }
  }

 private:
  [[nodiscard]] bool keeps_inner_exact() const {
    return args_.ascend_rounding && quantiser_of(args_.weights.q_up);
  }

  /// Some of a projection's result.
  void round_if_ascend(float* sums, Index count) const {
    if (args_.ascend_rounding) round_row(args_.hidden.dtype, count, sums);
  }

  [[nodiscard]] TensorView stretch(const TensorView& tensor) const {
    return tensor.narrow(0, tokens_.begin, tokens_.size());
  }

  /// Quantises the input, if the projection takes it so, and gives the product.
  [[nodiscard]] Gemm project(const TensorView& input, const Projection& projection,
                             WeightStrips strips, const QuantisedRows& quantised,
                             const GemmSink& sink, Index column_unit = 1) const {
    quantise_input(input, projection, quantised, threads_);
    return {matmul_of(input, projection, quantised), &sink, column_unit, false, strips};
  }

  void normalise_queries(const RmsNorm& norm, const TensorView& q_inner) const {
    const int threads = threads_for(static_cast<double>(q_inner.size() * 4), threads_);
    parallel_for(tokens_.size(), threads, [&](Index token, int thread) {
      float* normed = scratch_.rows[thread].normed;
      float* c_q = floats_at(scratch_.c_q, token);
      round_if_ascend(c_q, widths_.inner);
      rms_norm(norm, c_q, widths_.inner, normed);
      if (keeps_inner_exact()) std::copy_n(normed, widths_.inner, c_q);
      store_row(normed, widths_.inner, 1, q_inner.dtype, q_inner.at(token));
    });
  }

  void write_keys() const {
    const Cache cache(args_.cache);
    const auto write_key = [&](Index token, PageRow row, int thread) {
      const RowScratch rows = scratch_.rows[thread];
      float* c_kv = floats_at(scratch_.c_kv, token - tokens_.begin);
      const ValueRows key{DType::kFloat32, reinterpret_cast<std::byte*>(rows.normed),
                          rows.key_rope};
      round_if_ascend(c_kv, widths_.latent);
      rms_norm(args_.weights.kv_norm, c_kv, widths_.latent, rows.normed);
      store_row(rows.normed, widths_.latent, args_.weights.latent_scale, key.dtype, key.latent);
      store_rope(c_kv + widths_.latent, rotation_of(token, rows), rows, 1, key.dtype, key.rope);
      write_row(key, cache, row, args_.ascend_rounding);
    };
    for_each_cached(cache, args_.slots, tokens_, threads_, write_key);
  }

  void absorb_queries() const {
    const auto absorb = [&](const GemmSink& sink) {
      scratch_.gemm.run(std::array{
          Gemm{matmul_of(q_nope_, args_.weights.kv_up, {.transposed = true}, widths_.nope), &sink,
               1, true}});
    };
    if (args_.q_factors) return absorb(CodeSink(args_, *args_.q_factors, stretch(args_.q)));
    absorb(StoreSink(stretch(args_.q)));
  }

  /// None if the token is not rotated. Only an uncached token can lie outside the table.
  [[nodiscard]] std::optional<FloatRotation> rotation_of(Index token,
                                                         const RowScratch& rows) const {
    if (!args_.cos_sin || !args_.positions) return std::nullopt;
    const TensorView& table = *args_.cos_sin;
    const Index position = index_at(*args_.positions, token);
    if (position < 0 || position >= table.shape[0]) return std::nullopt;
    const Index pairs = widths_.rope / 2;
    const Index angles = table.shape[1] / 2;
    load_row(table.dtype, table.at(position), angles, rows.cos);
    load_row(table.dtype, table.at(position, angles), angles, rows.sin);
    return FloatRotation(args_.weights.pairing == Pairing::kAdjacent, pairs, {0, angles}, rows.cos,
                         rows.sin);
  }

  /// Each channel by its own cosine and sine.
  void turn_channels(const float* source, const RowScratch& rows) const {
    const Index pairs = widths_.rope / 2;
    for (const Index own : {Index{0}, pairs}) {
      for (Index i = own; i < own + pairs; i += kLanes) {
        const Vec other = own == 0 ? -load(source + i + pairs) : load(source + i - pairs);
        store(rows.rotated + i,
              fma(other, load(rows.sin + i), load(source + i) * load(rows.cos + i)));
      }
    }
  }

  void store_rope(float* source, const std::optional<FloatRotation>& rotation,
                  const RowScratch& rows, float scale, DType dtype, std::byte* target) const {
    round_if_ascend(source, widths_.rope);
    if (rotation && args_.per_channel) {
      turn_channels(source, rows);
    } else if (rotation) {
      if (args_.weights.pairing == Pairing::kAdjacentToHalves) {
        for (Index i = 0; i < widths_.rope / 2; ++i) {
          rows.rotated[i] = source[2 * i];
          rows.rotated[widths_.rope / 2 + i] = source[2 * i + 1];
        }
      } else {
        std::copy_n(source, widths_.rope, rows.rotated);
      }
      rotation->apply(reinterpret_cast<std::byte*>(rows.rotated));
    }
    store_row(rotation ? rows.rotated : source, widths_.rope, scale, dtype, target);
  }

  const MlaPreprocessArgs& args_;
  const StageScratch& scratch_;
  const Widths& widths_;
  Range tokens_;
  int threads_;
  TensorView q_nope_;
};

void run(const MlaPreprocessArgs& given, const Launch& launch) {
  const MlaPreprocessArgs args = without_strips(given);
  Arena arena(launch.workspace);
  const StageScratch scratch(arena, args, given.weights, launch.threads);
  const auto stages = [&](int /*thread*/) {
    in_stretches(args.hidden.shape[0], kStageTokens,
                 [&](Range tokens) { Stages(args, scratch, tokens, launch.threads).run(); });
  };
  StepWeights(args.weights, scratch.widths.rope, nullptr)
      .hold_threads_for(args.hidden.shape[0], launch.threads, ThreadBody::of(stages));
}

std::size_t scratch_size(const MlaPreprocessArgs& args, const Launch& launch) {
  Arena arena;
  const StageScratch scratch(arena, without_strips(args), args.weights, launch.threads);
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<MlaPreprocessArgs> kMlaPreprocess{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
