#include "cpu/matmul/gemm_step.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/load/quantise.hpp"
#include "cpu/matmul/matrix_unit.hpp"
#include "format/strips.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// The prefetcher runs this far ahead of weights that are read in place.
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
  const TensorView& a = step.gemm().a;
  return {a.at(step.tokens.begin, step.head, step.depth.begin), a.strides[0] * size_of(a.dtype),
          step.tokens.size(), step.depth.size(), a.dtype};
}

Block b_block(const GemmStep& step, Range columns) {
  const TensorView& b = step.gemm().b;
  const std::byte* origin = b.at(step.head, step.depth.begin, columns.begin);
  if (step.gemm().dense_along_k()) {
    return {origin, b.strides[2] * size_of(b.dtype), columns.size(), step.depth.size(), b.dtype};
  }
  return {origin, b.strides[1] * size_of(b.dtype), step.depth.size(), columns.size(), b.dtype};
}

/// Returns a step's rows of `b`, and the values of each, in the order in which they are stored.
std::pair<Range, Range> stored_ranges(const GemmStep& step, Range columns) {
  return step.gemm().dense_along_k() ? std::pair(columns, step.depth)
                                     : std::pair(step.depth, columns);
}

/// For a weight with strips: each row of this block is one strip of all the step's rows.
Block strips_block(const GemmStep& step, Range columns) {
  const TensorView& b = step.gemm().b;
  const auto [run, gap] = step.gemm().strips;
  const auto [rows, values] = stored_ranges(step, columns);
  const Index first = values.begin / run;
  return {b.at(step.head) + (first * gap + rows.begin * run) * size_of(b.dtype),
          gap * size_of(b.dtype), ceil_div(values.end, run) - first, rows.size() * run, b.dtype};
}

/// Copies one panel of a weight with strips to `target`, and returns it as `b_block` would.
Block join_strips(const GemmStep& step, Range columns, std::byte* target) {
  const Block strips = strips_block(step, columns);
  const auto [rows, values] = stored_ranges(step, columns);
  const Index size = size_of(strips.dtype);
  const Index run = step.gemm().strips.run * size;
  const Index pitch = values.size() * size;
  Index skipped = values.begin * size % run;
  for (Index strip = 0, done = 0; strip < strips.count; ++strip, skipped = 0) {
    const std::byte* source = strips.origin + strip * strips.stride + skipped;
    const Index bytes = std::min(run - skipped, pitch - done);
    const auto copy = [&](std::size_t count, Index height) {
      for (Index row = 0; row < height; ++row)
        std::memcpy(target + row * pitch + done, source + row * run, count);
    };
    if (bytes == kStrip) {  // With a constant size, each copy is one vector move.
      copy(kStrip, rows.size());
    } else {
      copy(bytes, rows.size());
    }
    done += bytes;
  }
  return {target, pitch, rows.size(), values.size(), strips.dtype};
}

/// Returns the scales of `b_block(step, columns)`, and fills `rows` with an entry for each of its
/// rows.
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
  if (blocks.rows_along_k == step.gemm().dense_along_k()) std::swap(outer, inner);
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

/// Returns the scale of one weight.
float scale_at(const BlockScales& scales, Index head, Index k, Index n) {
  const Index row = scales.first_row + head * scales.head_rows + (scales.rows_along_k ? k : n);
  return read<float>(scales.grid.at(row / scales.block_rows,
                                    (scales.rows_along_k ? n : k) / scales.block_columns));
}

/// Finds the factors that multiply the sums of a panel's codes within one step.
void find_column_factors(const GemmStep& step, const BlockScales& scales, Range panel,
                         std::array<float, kPanel>& factors) {
  const auto factor_of = [&](Index n) {
    return scale_at(scales, step.head, step.depth.begin, n) * unit_of(step.gemm().b.dtype);
  };
  const Index block = scales.rows_along_k ? scales.block_columns : scales.block_rows;
  const Index first = scales.rows_along_k ? 0 : scales.first_row + step.head * scales.head_rows;
  for (Index n = panel.begin; n < panel.end;) {
    const Index count = std::min(block - (first + n) % block, panel.end - n);
    std::fill_n(&factors[n - panel.begin], count, factor_of(n));
    n += count;
  }
}

/// Multiplies a step's activations, which are stored as pairs, by the scales of their weight rows.
void fold_scales(const GemmStep& step, const BlockScales& scales, float* a, Index pitch) {
  std::array<std::array<float, kDepth>, 2> halves{};
  const Index row = scales.first_row + step.head * scales.head_rows + step.depth.begin;
  for (Index k = 0; k < step.depth.size(); ++k)
    halves[k % 2][k / 2] = read<float>(scales.grid.at(row + k)) * unit_of(step.gemm().b.dtype);
  for (Index token = 0; token < step.tokens.size(); ++token, a += pitch) {
    for (Index i = 0; 2 * i < step.depth.size(); i += kLanes) {
      const Vec words = load(a + i);
      store(a + i,
            make_pair(from_bfloat16(to_bfloat16(first_of_pair(words) * load(&halves[0][i]))),
                      from_bfloat16(to_bfloat16(second_of_pair(words) * load(&halves[1][i])))));
    }
  }
}

void prefetch_rows_of(const Block& block, Range rows, PrefetchList& list) {
  list.add_rows(block.origin + rows.begin * block.stride, block.stride,
                std::min(rows.end, block.count) - rows.begin, block.row_bytes());
}

/// Returns how many rows of `b` are prefetched before a step starts.
Index lead_of(const GemmStep& step, const Block& weights) {
  if (step.path->kernel == GemmKernel::kTiles) return weights.count;
  return std::max<Index>(4, kLeadBytes / std::max<Index>(weights.row_bytes(), 1));
}

bool same_activations(const GemmStep& step, const GemmStep& other) {
  return step.path == other.path && step.head == other.head &&
         step.tokens.begin == other.tokens.begin && step.depth.begin == other.depth.begin;
}

/// Returns the part of a step that takes at most `most` values of k, from its value `first` on.
GemmStep part_of(GemmStep step, Index first, Index most) {
  step.accumulate |= first > 0;
  step.depth = {step.depth.begin + first,
                std::min(step.depth.begin + first + most, step.depth.end)};
  return step;
}

/// The block is passed by value, because storing an address could alias anything behind a
/// reference.
Source source_of(const Block block, const std::byte** rows) {
  for (Index row = 0; row < block.count; ++row) rows[row] = block.origin + row * block.stride;
  return {block.dtype, rows, block.count, 0, block.width};
}

/// Returns where the packed panel that starts at `column` stores its values from `k` on.
const std::byte* piece_at(const GemmStep& step, Index column, Index k) {
  const TensorView& b = step.gemm().b;
  return b.at(step.head) + (column * b.shape[1] + k * kPackedColumns) * size_of(b.dtype);
}

/// Returns the piece that is multiplied after this one, or this one again if it is the last.
const std::byte* piece_after(const GemmStep& step, Index column, Range depth,
                             const GemmStep& next) {
  if (depth.end < step.depth.end) return piece_at(step, column, depth.end);
  if (column + kPackedColumns < step.columns.end)
    return piece_at(step, column + kPackedColumns, step.depth.begin);
  if (next.path != nullptr && next.gemm().packed)
    return piece_at(next, next.columns.begin, next.depth.begin);
  return piece_at(step, column, step.depth.begin);
}

/// Fills and returns `factors` for a piece of a panel. Returns null if the weights have no blocks.
const float* find_block_factors(const GemmStep& step, Index column, Range depth, float* factors) {
  const Gemm& gemm = step.gemm();
  if (!gemm.b_scales || gemm.b_scales->block_rows == 1) return nullptr;
  const TensorView& grid = gemm.b_scales->grid;
  const Index row = (step.head * gemm.b_scales->head_rows + column) / kWeightBlock;
  for (Index i = 0; i * kWeightBlock < depth.size(); ++i) {
    factors[i] = read<float>(grid.at(row, depth.begin / kWeightBlock + i)) * unit_of(gemm.b.dtype);
  }
  return factors;
}

/// Returns the pitch of the activations for packed weights, in words. It is an odd number of cache
/// lines.
constexpr Index packed_pitch(Index words) { return round_up(words, 32) + 16; }

Index activation_words(const GemmShape& shape) {
  const Index rows = round_up(std::min(shape.tokens, kTaskTokens), kLanes);
  const Index words = std::max(panel_words(Format::kFloat), panel_words(Format::kIntegers));
  const Index of_packed = packed_pitch(shape.tokens > kStreamedTokens ? words : kStreamedSlice);
  return std::max(
      {rows * kRowPitch, kInPlaceWords,
       shape.packed ? std::max(rows * of_packed, kInPlaceWords + kStreamedTokens * packed_pitch(1))
                    : 0});
}

Index sums_for(const GemmShape& shape) {
  const Index unit = shape.packed ? std::lcm(shape.column_unit, kPackedColumns) : shape.column_unit;
  const Index pitch = sums_pitch(std::max(kWideTaskColumns, unit));
  return std::min(shape.tokens * pitch, std::max(kTaskSums, pitch));
}

}  // namespace

GemmTiles::GemmTiles(Arena& arena, const GemmShape& shape)
    : a(arena.take<float>(activation_words(shape))),
      b(arena.take<float>(shape.packed && shape.tokens > 4
                              ? panel_words(Format::kIntegers) * kPackedColumns
                              : kDepth * kPanel)),
      sums(arena.take<float>(sums_for(shape))),
      row_factors(
          arena.take<float>(2 * kDepth / kWeightBlock * std::min(shape.tokens, kTaskTokens))),
      rows(arena.take<const std::byte*>(std::max(kTaskTokens, kIntegersPerWord * kDepth))),
      scales(arena.take<const std::byte*>(kDepth)),
      joined(arena.take<std::byte>(shape.strips ? 4 * kDepth * kPanel : 0)) {}

void StepMultiplier::multiply_step(const GemmStep& step, const GemmStep& next) {
  prefetch_.clear();
  switch (step.path->kernel) {
    case GemmKernel::kPanels:
      return multiply_panels(step, next);
    case GemmKernel::kDots:
      return multiply_in_place(step, next);
    case GemmKernel::kScaledDots:
      return multiply_scaled_in_place(step, next);
    case GemmKernel::kTiles:
      return multiply_tiles(step, next);
  }
}

void StepMultiplier::prefetch_start_of(const GemmStep& step, const GemmStep& before) {
  if (step.path == nullptr || step.gemm().packed) return;
  const Block weights = (step.gemm().strips.run > 0 ? strips_block : b_block)(step, step.columns);
  if (!same_activations(step, before))
    prefetch_rows_of(a_block(step), {0, step.tokens.size()}, prefetch_);
  prefetch_rows_of(weights, {0, lead_of(step, weights)}, prefetch_);
}

Source StepMultiplier::weights_of(const GemmStep& step, Range columns) const {
  const bool has_strips = step.gemm().strips.run > 0;
  Source source = source_of(
      has_strips ? join_strips(step, columns, tiles_.joined) : b_block(step, columns), tiles_.rows);
  const bool has_factors =
      step.path->kernel == GemmKernel::kTiles && step.path->format != Format::kFloat;
  if (const auto& blocks = step.gemm().b_scales; blocks && !has_factors)
    source.scales = b_scales(step, columns, *blocks, tiles_.scales);
  return source;
}

bool StepMultiplier::needs_activations(const GemmStep& step) {
  return !same_activations(step, std::exchange(loaded_, step));
}

void StepMultiplier::load_activations(const GemmStep& step, Index pitch, Prefetcher& ahead) const {
  const Gemm& gemm = step.gemm();
  const Format format = step.path->format;
  const Block rows = a_block(step);
  const auto grouped = [&](Index i) {
    return GroupedRow{gemm.a.dtype, gemm.a.at(step.tokens.begin + i, step.head), gemm.a.shape[2],
                      gemm.a_group, grid_of(gemm.b.dtype)};
  };
  if (gemm.a_group > 0 && format != Format::kFloat) {
    return round_to_codes(
        {grouped(0), rows.stride, rows.count, tiles_.a, pitch, tiles_.row_factors}, step.depth,
        ahead);
  }
  load_rows(format, source_of(rows, tiles_.rows), tiles_.a, pitch, ahead);
  if (gemm.b_scales && format != Format::kFloat && !has_steady_scales(gemm, *gemm.b_scales))
    fold_scales(step, *gemm.b_scales, tiles_.a, pitch);
  const Pace pace = ahead.pace_for(step.depth.size());
  for (Index i = 0; gemm.a_group > 0 && i < rows.count; ++i) {
    round_groups(grouped(i), step.depth, tiles_.a + i * pitch);
    ahead.step(pace);
  }
}

void StepMultiplier::multiply_panels(const GemmStep& step, const GemmStep& next) {
  const Gemm& gemm = step.gemm();
  const Format format = step.path->format;
  Block a = a_block(step);
  if (size_of(a.dtype) * values_per_word(format) != 4 || step.path->uses_matrix_unit) {
    const Index pitch = packed_pitch(words_for(format, step.path->step));
    if (Prefetcher nothing; needs_activations(step)) load_activations(step, pitch, nothing);
    a.origin = reinterpret_cast<const std::byte*>(tiles_.a);
    a.stride = 4 * pitch;
  }
  if (a.count > kStreamedTokens && step.depth.end == gemm.a.shape[2])
    gemm.sink->expect(step.tokens, step.head, step.columns, prefetch_);
  Prefetcher results =
      prefetch_.spread_over(a.count * step.columns.size() * words_for(format, a.width) / kLanes);

  const Index slice = step.path->slice;
  std::array<float, kStreamedSlice / kWeightBlock> factors{};
  static_assert(2 * panel_words(Format::kBFloat16Pair) <= kStreamedSlice);
  for (Index column = step.columns.begin; column < step.columns.end; column += kPackedColumns) {
    for (Index k = 0; k < a.width; k += slice) {
      const Range depth{step.depth.begin + k,
                        std::min(step.depth.begin + k + slice, step.depth.end)};
      const PanelProduct product{.format = format,
                                 .rows = a.count,
                                 .depth = depth.size(),
                                 .a = a.origin + 4 * words_for(format, k),
                                 .a_pitch = a.stride,
                                 .b = piece_at(step, column, depth.begin),
                                 .b_dtype = gemm.b.dtype,
                                 .factors = find_block_factors(step, column, depth, factors.data()),
                                 .c = tiles_.sums + (column - step.columns.begin),
                                 .c_pitch = sums_pitch(step.columns.size()),
                                 .accumulate = step.accumulate || k > 0};
      if (step.path->uses_matrix_unit) {
        if constexpr (kHasMatrixUnit)
          multiply_on_tiles(product, piece_after(step, column, depth, next), tiles_.b);
      } else if (step.path->streams) {
        stream_panel(product);
      } else {
        multiply_panel(product, piece_after(step, column, depth, next), tiles_.b, results);
      }
    }
  }
}

void StepMultiplier::multiply_tiles(const GemmStep& step, const GemmStep& next) {
  const Gemm& gemm = step.gemm();
  const Format format = step.path->format;
  const Index words = words_for(format, step.depth.size());
  const Index tokens = step.tokens.size();
  const Index loaded = step.columns.size() * step.depth.size();
  prefetch_start_of(next, step);
  if (step.depth.end == gemm.a.shape[2])
    gemm.sink->expect(step.tokens, step.head, step.columns, prefetch_);
  Prefetcher ahead = prefetch_.spread_over(
      tokens * step.columns.size() * words / kLanes +
      work_to_load(tokens * step.depth.size() * size_of(gemm.a.dtype)) +
      (gemm.b_scales && format == Format::kFloat ? work_to_widen(loaded)
                                                 : work_to_load(loaded * size_of(gemm.b.dtype))));

  if (needs_activations(step)) load_activations(step, kRowPitch, ahead);
  // A sum of codes must end where their scale changes.
  const bool of_codes = gemm.b_scales && format != Format::kFloat;
  const Index most = of_codes ? kWeightBlock : step.depth.size();
  for (Index k = 0; k < step.depth.size(); k += most)
    multiply_columns(part_of(step, k, most), k, ahead);
}

void StepMultiplier::multiply_columns(const GemmStep& step, Index skipped,
                                      Prefetcher& ahead) const {
  const Gemm& gemm = step.gemm();
  const Format format = step.path->format;
  const Index tokens = step.tokens.size();
  alignas(kCacheLine) std::array<float, kPanel> factors{};
  for (Index first = 0; first < step.columns.size(); first += kPanel) {
    const Index column = step.columns.begin + first;
    const Range panel{column, std::min(column + kPanel, step.columns.end)};
    const Source weights = weights_of(step, panel);
    Product product{.format = format,
                    .rows = tokens,
                    .columns = panel.size(),
                    .depth = words_for(format, step.depth.size()),
                    .a = tiles_.a + words_for(format, skipped),
                    .b = tiles_.b,
                    .b_pitch = kPanel,
                    .c = tiles_.sums + first,
                    .c_pitch = sums_pitch(step.columns.size()),
                    .accumulate = step.accumulate};
    if (gemm.b_scales && format != Format::kFloat && has_steady_scales(gemm, *gemm.b_scales)) {
      find_column_factors(step, *gemm.b_scales, panel, factors);
      product.column_factors = factors.data();
      if (gemm.a_group > 0) product.factors = tiles_.row_factors + skipped / kWeightBlock * tokens;
    }
    if (gemm.dense_along_k()) {
      load_columns(format, weights, tiles_.b, kPanel, ahead);
      multiply(product, ahead);
    } else {
      load_and_multiply(weights, product, ahead);
    }
  }
}

/// Calls `dots` to multiply a few rows of weights, where they are stored, by `kTogether` tokens at
/// a time. It does `work` multiply-adds for each vector of weights.
template <Index kTogether, typename Multiply>
void StepMultiplier::stream_weights(const GemmStep& step, const GemmStep& next, Index work,
                                    const Multiply& dots) {
  const Block all = b_block(step, step.columns);
  prefetch_rows_of(all, {lead_of(step, all), all.count}, prefetch_);
  prefetch_start_of(next, step);
  Prefetcher ahead =
      prefetch_.spread_over(work * all.count * words_for(step.path->format, all.width) / kLanes);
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

void StepMultiplier::multiply_in_place(const GemmStep& step, const GemmStep& next) {
  const Format format = step.path->format;
  const Index tokens = step.tokens.size();
  const Index words = dot_vector_words(format, 1, step.depth.size());
  if (needs_activations(step)) {
    const Source all = source_of(a_block(step), tiles_.rows);
    for (Index token = 0; token < tokens; token += kMaxDotVectors) {
      const Index count = std::min(kMaxDotVectors, tokens - token);
      load_dot_vectors(format, all.with_rows(token, count), tiles_.a + token * words);
    }
  }
  if (tokens <= 4 && step.columns.size() + kDotRows <= kTaskTokens)
    return multiply_in_streams(step, next);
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

/// The rows of a register tile are far apart, so that each goes on where the last tile's ended.
void StepMultiplier::multiply_in_streams(const GemmStep& step, const GemmStep& next) const {
  const Block block = b_block(step, step.columns);
  const Index tiles = ceil_div(block.count, kDotRows);
  const auto row_at = [&](Index place) { return place % kDotRows * tiles + place / kDotRows; };
  for (Index place = 0; place < tiles * kDotRows; ++place)
    tiles_.rows[place] = block.origin + std::min(row_at(place), block.count - 1) * block.stride;
  const Source weights{block.dtype, tiles_.rows, tiles * kDotRows, 0, block.width};
  const Index tokens = step.tokens.size();
  Prefetcher nothing;
  multiply(Dots{step.path->format, {&weights, 1}, tiles_.a, tokens, tiles_.b, true}, nothing);

  if (next.path != nullptr && next.path->kernel == GemmKernel::kDots) {
    const Block soon = b_block(next, next.columns);
    for (Index row = 0; row < soon.count; row += ceil_div(soon.count, kDotRows))
      prefetch_row(soon.origin + row * soon.stride, 4 * kCacheLine);
  }
  const Index pitch = sums_pitch(block.count);
  for (Index place = 0; place < weights.count; ++place) {
    const Index row = row_at(place);
    for (Index t = 0; t < tokens && row < block.count; ++t) {
      const Vec sum = splat(tiles_.b[place * dot_work(tokens) + t]);
      float& total = tiles_.sums[t * pitch + row];
      total = (step.accumulate ? add_sums(step.path->format, splat(total), sum) : sum)[0];
    }
  }
}

void StepMultiplier::multiply_scaled_in_place(const GemmStep& step, const GemmStep& next) {
  const Format format = step.path->format;
  const Index words = words_for(format, step.depth.size());
  const Index pitch = round_up(words, Index{2} * kLanes);
  if (Prefetcher nothing; needs_activations(step)) {
    load_activations(step, pitch, nothing);
    arrange_scaled_vectors(format, tiles_.a, pitch, step.tokens.size(), words);
  }
  stream_weights<kMaxScaledVectors>(
      step, next, step.tokens.size(), [&](const Source& weights, Range some, Prefetcher& ahead) {
        multiply(ScaledDots{format, weights, tiles_.a + some.begin * pitch, pitch, some.size(),
                            tiles_.b},
                 ahead);
      });
}

/// Moves sums from `tiles_.b`, where they are stored as [column][token], to the task's sums.
void StepMultiplier::add_transposed(const GemmStep& step, Range tokens, Range columns) const {
  const Index pitch = sums_pitch(step.columns.size());
  for (Index column = 0; column < columns.size(); column += kLanes) {
    std::array<Vec, kLanes> square{};
    for (Index i = 0; i < kLanes; ++i)
      square[i] = load(tiles_.b + (column + i) * dot_work(tokens.size()));
    transpose(square);
    float* sums = tiles_.sums + tokens.begin * pitch + columns.begin + column;
    for (Index i = 0; i < tokens.size(); ++i, sums += pitch)
      store(sums, step.accumulate ? add_sums(step.path->format, load(sums), square[i]) : square[i]);
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
