#include "cpu/blocks/gemm.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/blocks/dots.hpp"
#include "cpu/blocks/gemm_schedule.hpp"
#include "cpu/blocks/microkernel.hpp"
#include "cpu/blocks/quantise.hpp"
#include "cpu/blocks/rows.hpp"
#include "cpu/blocks/scaled.hpp"
#include "cpu/blocks/tile_loader.hpp"
#include "cpu/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Room for a last whole vector, and an odd number of cache lines.
constexpr Index pitch_for(Index columns) { return round_up(columns, 32) + 16; }

/// How far the prefetcher then runs ahead.
constexpr Index kLeadBytes = Index{32} << 10;

/// Rows of a matrix, and the values of each that a step needs.
struct Block {
  const std::byte* origin;
  Index stride;  ///< In bytes
  Index count;
  Index width;
  DType dtype;

  [[nodiscard]] Index row_bytes() const { return width * size_of(dtype); }
};

Block a_block(const GemmStep& step) {
  const TensorView& a = step.gemm->a;
  return {a.at(step.tokens.begin, step.head, step.depth.begin), a.strides[0] * size_of(a.dtype),
          step.tokens.size(), step.depth.size(), a.dtype};
}

Block b_block(const GemmStep& step, Range columns) {
  const TensorView& b = step.gemm->b;
  const std::byte* origin = b.at(step.head, step.depth.begin, columns.begin);
  if (step.gemm->dense_along_k()) {
    return {origin, b.strides[2] * size_of(b.dtype), columns.size(), step.depth.size(), b.dtype};
  }
  return {origin, b.strides[1] * size_of(b.dtype), step.depth.size(), columns.size(), b.dtype};
}

/// The scales of `b_block(step, columns)`; `rows` gets an entry for each of its rows.
RowScales b_scales(const GemmStep& step, Range columns, const BlockScales& blocks,
                   const std::byte** rows) {
  struct Axis {
    Index first;
    Index count;
    Index block;
    Index stride;
  };
  const auto [down, across] =
      blocks.rows_along_k ? std::pair(step.depth, columns) : std::pair(columns, step.depth);
  Axis outer{blocks.first_row + step.head * blocks.head_rows + down.begin, down.size(),
             blocks.block_rows, 4 * blocks.grid.strides[0]};
  Axis inner{across.begin, across.size(), blocks.block_columns, 4 * blocks.grid.strides[1]};
  if (blocks.rows_along_k == step.gemm->dense_along_k()) std::swap(outer, inner);
  const std::byte* scale = blocks.grid.at(0) + outer.first / outer.block * outer.stride;
  for (Index i = 0, left = outer.block - outer.first % outer.block; i < outer.count; ++i, --left) {
    if (left == 0) {
      scale += outer.stride;
      left = outer.block;
    }
    rows[i] = scale;
  }
  return {rows, inner.stride, inner.block, inner.first};
}

/// What kWeightOffset has added to each of a token's sums.
std::uint32_t surplus_of(const Gemm& gemm, Index token) {
  if (kWeightOffset == 0 || (kHasMatrixUnit && !in_place(gemm))) return 0;
  Vec sums{};
  for (Index i = 0, end = gemm.a.shape[2]; i < end; i += Index{sizeof(Vec)})
    sums = multiply_add<Format::kIntegers>(load_first<Vec>(gemm.a.at(token, 0, i), end - i), Vec{},
                                           sums);
  std::uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += bits_of(sums)[lane];
  return total;
}

/// Turns a row of int32 sums into floats.
void scale_integers(const IntegerScales& scales, Index token, Range columns, std::uint32_t surplus,
                    float* sums) {
  using Signed = std::int32_t __attribute__((vector_size(sizeof(Vec))));
  using Doubles = double __attribute__((vector_size(2 * sizeof(Vec))));
  const auto factor = read<float>(scales.row_scale.at(token));
  for (Index n = columns.begin; n < columns.end; n += kLanes, sums += kLanes) {
    const auto gather = [&](const TensorView& words) {
      const Index count = std::min<Index>(kLanes, columns.end - n);
      if (words.strides[0] == 1) return load_first<Signed>(words.at(n), 4 * count);
      Signed some{};
      for (Index i = 0; i < count; ++i) some[i] = read<std::int32_t>(words.at(n + i));
      return some;
    };
    const auto exact = std::bit_cast<Signed>(load<Bits>(sums) - surplus);
    Vec values = __builtin_convertvector(exact, Vec);
    if (scales.bias) {  // Which may take a sum past 32 bits
      values = __builtin_convertvector(__builtin_convertvector(exact, Doubles) +
                                           __builtin_convertvector(gather(*scales.bias), Doubles),
                                       Vec);
    }
    store(sums, values * factor * std::bit_cast<Vec>(gather(scales.column_scale)));
  }
}

class GemmWorker {
 public:
  GemmWorker(const GemmScratch& scratch, int thread) : tiles_(scratch[thread]), thread_(thread) {}

  void run(const GemmSchedule& schedule, Tickets& tickets) {
    for (GemmStep step = schedule.task(tickets.take()); step.gemm != nullptr;) {
      const bool last = step.depth.end == step.gemm->a.shape[2];
      const GemmStep next =
          last ? schedule.task(tickets.take()) : GemmSchedule::at_depth(step, step.depth.end);
      prefetch_.clear();
      if (!in_place(*step.gemm)) {
        multiply_tiles(step, next);
      } else if (step.gemm->b_scales) {
        multiply_scaled_in_place(step, next);
      } else {
        multiply_in_place(step, next);
      }
      if (last) finish(step);
      step = next;
    }
  }

 private:
  void prefetch(const Block& block, Range rows) {
    prefetch_.add_rows(block.origin + rows.begin * block.stride, block.stride,
                       std::min(rows.end, block.count) - rows.begin, block.row_bytes());
  }

  /// Rows of `b` that are prefetched before a step starts.
  static Index lead_of(const GemmStep& step, const Block& weights) {
    if (!in_place(*step.gemm)) return weights.count;
    const Index row_bytes = std::max<Index>(weights.row_bytes(), 1);
    return std::max<Index>(4, kLeadBytes / row_bytes);
  }

  void prefetch_start_of(const GemmStep& step, const GemmStep& before) {
    if (step.gemm == nullptr) return;
    const Block weights = b_block(step, step.columns);
    if (!same_activations(step, before)) prefetch(a_block(step), {0, step.tokens.size()});
    prefetch(weights, {0, lead_of(step, weights)});
  }

  static bool same_activations(const GemmStep& step, const GemmStep& other) {
    return step.gemm == other.gemm && step.head == other.head &&
           step.tokens.begin == other.tokens.begin && step.depth.begin == other.depth.begin;
  }

  /// By value: stores of addresses could alias anything that is behind a reference.
  [[nodiscard]] Source source_of(const Block block) const {
    const std::byte** rows = tiles_.rows;
    for (Index row = 0; row < block.count; ++row) rows[row] = block.origin + row * block.stride;
    return {block.dtype, rows, block.count, 0, block.width};
  }

  [[nodiscard]] Source weights_of(const GemmStep& step, Range columns) const {
    Source source = source_of(b_block(step, columns));
    if (const auto& blocks = step.gemm->b_scales)
      source.scales = b_scales(step, columns, *blocks, tiles_.scales);
    return source;
  }

  void load_activations(const GemmStep& step, Index pitch, Prefetcher& ahead) const {
    const Gemm& gemm = *step.gemm;
    load_rows(format_of(gemm), source_of(a_block(step)), tiles_.a, pitch, ahead);
    for (Index i = 0; gemm.a_group > 0 && i < step.tokens.size(); ++i) {
      round_groups(gemm.a.dtype, gemm.a.at(step.tokens.begin + i, step.head), gemm.a.shape[2],
                   gemm.a_group, step.depth, tiles_.a + i * pitch);
    }
  }

  /// Whether the step's activations are still to be loaded; the caller then does.
  bool needs_activations(const GemmStep& step) {
    return !same_activations(step, std::exchange(loaded_, step));
  }

  void multiply_tiles(const GemmStep& step, const GemmStep& next) {
    const Format format = format_of(*step.gemm);
    const Index words = words_for(format, step.depth.size());
    const Index tokens = step.tokens.size();
    const Index loaded = step.columns.size() * step.depth.size();
    prefetch_start_of(next, step);
    if (step.depth.end == step.gemm->a.shape[2])
      step.gemm->sink->expect(step.tokens, step.head, step.columns, prefetch_);
    Prefetcher ahead = prefetch_.spread_over(
        tokens * step.columns.size() * words / kLanes +
        work_to_load(tokens * step.depth.size() * size_of(step.gemm->a.dtype)) +
        (step.gemm->b_scales ? work_to_widen(loaded)
                             : work_to_load(loaded * size_of(step.gemm->b.dtype))));

    if (needs_activations(step)) load_activations(step, kRowPitch, ahead);
    for (Index first = 0; first < step.columns.size(); first += kPanel) {
      const Index column = step.columns.begin + first;
      const Range panel{column, std::min(column + kPanel, step.columns.end)};
      const Source weights = weights_of(step, panel);
      const Product product{.format = format,
                            .rows = tokens,
                            .columns = panel.size(),
                            .depth = words,
                            .a = tiles_.a,
                            .b = tiles_.b,
                            .b_pitch = kPanel,
                            .c = tiles_.sums + first,
                            .c_pitch = pitch_for(step.columns.size()),
                            .accumulate = step.depth.begin > 0};
      if (step.gemm->dense_along_k()) {
        load_columns(format, weights, tiles_.b, kPanel, ahead);
        multiply(product, ahead);
      } else {
        load_and_multiply(weights, product, ahead);
      }
    }
  }

  void multiply_in_place(const GemmStep& step, const GemmStep& next) {
    const Format format = format_of(*step.gemm);
    const Index tokens = step.tokens.size();
    const Index words = dot_vector_words(format, 1, step.depth.size());
    if (needs_activations(step)) {
      const Source all = source_of(a_block(step));
      for (Index token = 0; token < tokens; token += kMaxDotVectors) {
        const Index count = std::min(kMaxDotVectors, tokens - token);
        load_dot_vectors(format, all.with_rows(token, count), tiles_.a + token * words);
      }
    }
    stream_weights<kMaxDotVectors>(step, next, in_place_work(tokens),
                                   [&](const Source& weights, Range some, Prefetcher& ahead) {
                                     multiply(Dots{.format = format,
                                                   .parts = {&weights, 1},
                                                   .vectors = tiles_.a + some.begin * words,
                                                   .count = some.size(),
                                                   .c = tiles_.b},
                                              ahead);
                                   });
  }

  void multiply_scaled_in_place(const GemmStep& step, const GemmStep& next) {
    const Index pitch = round_up(step.depth.size(), kLanes);
    if (Prefetcher nothing; needs_activations(step)) load_activations(step, pitch, nothing);
    stream_weights<kMaxScaledVectors>(
        step, next, step.tokens.size(), [&](const Source& weights, Range some, Prefetcher& ahead) {
          multiply(ScaledDots{weights, tiles_.a + some.begin * pitch, pitch, some.size(), tiles_.b},
                   ahead);
        });
  }

  /// Has `dots` multiply each few rows of weights, where they lie, by `kTogether` tokens at a time.
  /// It does `work` multiply-adds for each vector of weights.
  template <Index kTogether, typename Multiply>
  void stream_weights(const GemmStep& step, const GemmStep& next, Index work,
                      const Multiply& dots) {
    const Block all = b_block(step, step.columns);
    prefetch(all, {lead_of(step, all), all.count});
    prefetch_start_of(next, step);
    Prefetcher ahead = prefetch_.spread_over(work * all.count *
                                             words_for(format_of(*step.gemm), all.width) / kLanes);
    for (Index first = 0; first < all.count; first += kInPlaceColumns) {
      const Index column = step.columns.begin + first;
      const Source weights =
          weights_of(step, {column, std::min(column + kInPlaceColumns, step.columns.end)});
      for (Index token = 0; token < step.tokens.size(); token += kTogether) {
        const Range some{token, std::min(token + kTogether, step.tokens.size())};
        dots(weights, some, ahead);
        add_transposed(step, some, {first, first + weights.count});
      }
    }
  }

  /// Moves sums from `tiles_.b`, where they lie [column][token], to the task's.
  void add_transposed(const GemmStep& step, Range tokens, Range columns) const {
    const Index pitch = pitch_for(step.columns.size());
    for (Index column = 0; column < columns.size(); column += kLanes) {
      std::array<Vec, kLanes> square{};
      for (Index i = 0; i < kLanes; ++i) square[i] = load(tiles_.b + (column + i) * kMaxDotVectors);
      transpose(square);
      float* sums = tiles_.sums + tokens.begin * pitch + columns.begin + column;
      for (Index i = 0; i < tokens.size(); ++i, sums += pitch) {
        store(sums, step.depth.begin > 0 ? add_sums(format_of(*step.gemm), load(sums), square[i])
                                         : square[i]);
      }
    }
  }

  void finish(const GemmStep& step) const {
    const std::optional<TensorView>& bias = step.gemm->bias;
    float* sums = tiles_.sums;
    for (Index token = step.tokens.begin; token < step.tokens.end; ++token) {
      if (const auto& scales = step.gemm->integers)
        scale_integers(*scales, token, step.columns, surplus_of(*step.gemm, token), sums);
      if (bias) {
        add_row(bias->dtype, bias->at(step.head, step.columns.begin), step.columns.size(), 1, sums);
      }
      step.gemm->sink->take({token, step.head, step.columns, sums, thread_});
      sums += pitch_for(step.columns.size());
    }
  }

  [[maybe_unused]] MatrixUnit unit_;
  GemmTiles tiles_;
  int thread_;
  GemmStep loaded_;  ///< Whose activations `tiles_.a` holds
  PrefetchList prefetch_;
};

Index sums_for(const GemmShape& shape) {
  const auto floats = [&](Index tokens) {
    const Index widest = std::max(widest_task(tokens, 1), shape.column_unit);
    return std::min(tokens, shape.tokens) * pitch_for(widest);
  };
  return std::max(floats(kFewTokens), floats(kTaskTokens));
}

}  // namespace

void StoreSink::take(const GemmRow& row) const {
  store_row(row.sums, row.columns.size(), 1, out_.dtype,
            out_.at(row.token, row.head, row.columns.begin));
}

void StoreSink::expect(Range tokens, Index head, Range columns, PrefetchList& list) const {
  list.add_rows(out_.at(tokens.begin, head, columns.begin), out_.strides[0] * size_of(out_.dtype),
                tokens.size(), columns.size() * size_of(out_.dtype));
}

GemmTiles::GemmTiles(Arena& arena, const GemmShape& shape)
    : a(arena.take<float>(std::max(
          round_up(std::min(shape.tokens, kTaskTokens), kLanes) * kRowPitch, kInPlaceWords))),
      b(arena.take<float>(kDepth * kPanel)),
      sums(arena.take<float>(sums_for(shape))),
      rows(arena.take<const std::byte*>(std::max(kTaskTokens, kIntegersPerWord * kDepth))),
      scales(arena.take<const std::byte*>(kDepth)) {}

void run_gemms(std::span<const Gemm> gemms, const GemmScratch& scratch, int threads) {
  double work = 0;
  for (const Gemm& gemm : gemms) {
    work += static_cast<double>(gemm.a.shape[0]) * static_cast<double>(gemm.b.size());
  }
  threads = threads_for(work, threads);
  const GemmSchedule schedule(gemms, threads);
  Tickets tickets;
  parallel(threads, [&](int thread) {
    GemmWorker worker(scratch, thread);
    worker.run(schedule, tickets);
  });
}

}  // namespace latenta::cpu::LATENTA_ISA
