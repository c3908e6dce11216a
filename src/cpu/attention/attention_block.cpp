#include "cpu/attention/attention_block.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/attention/bias.hpp"
#include "cpu/matmul/dots.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

Index query_steps_of(const BlockShape& shape) {
  if (shape.integer_scores) return shape.key_widths[0] / kIntegerRun * shape.rows;
  return shape.coded_queries ? shape.rows : 0;
}

Index sums_of(const BlockShape& shape) {
  if (reads_in_streams(shape, 1)) return shape.heads * kMostStreamedRows * shape.value_width;
  return shape.integer_scores || shape.integer_values ? std::max(kRowGroup, kPanel) * kPanel : 0;
}

PlainBuffer buffer_for(Arena& arena, const BlockShape& shape) {
  if (shape.key_storage.gap == 0 && shape.value_storage.gap == 0) return {arena, 0, 0};
  return {arena, shape.keys, 4 * std::max(kRowGroup * kDepth, shape.keys * kPanel)};
}

/// Estimates the work of loading this many channels, as if the keys cost as much as the values.
Index work_to_read(const BlockShape& shape, Index channels) {
  if (shape.integer_values) return work_to_load(channels);
  if (shape.value_format != Format::kFloat) return work_to_load(2 * channels);
  if (shape.value_storage.has_codes() || shape.value_storage.blocks) return work_to_widen(channels);
  return work_to_load(channels * size_of(shape.value_storage.dtype));
}

/// Fills `mask` and returns it, or returns null if each row of the band sees each of its keys.
const Mask* mask_of(const Band& band, const QueryRows& rows, Index first_key, Mask& mask) {
  if (first_key >= band.seen_by_all.begin && first_key + band.keys <= band.seen_by_all.end)
    return nullptr;
  const auto in_tile = [&](Index key) {
    return static_cast<float>(std::clamp<Index>(key - first_key, 0, band.keys));
  };
  for (Index row = 0; row < band.pitch; ++row) {
    const Range own = row < band.rows ? rows.visible[band.first_row + row] : Range{};
    mask.begin[row] = in_tile(own.begin);
    mask.end[row] = in_tile(own.end);
  }
  return &mask;
}

/// Returns cap * tanh(score / cap), to about 2 ulp. NaN stays NaN.
Vec capped(Vec score, float cap, float inverse) {
  const Bits sign = bits_of(score) & 0x80000000;
  const Vec size = from_bits(bits_of(score) ^ sign);
  const Vec x = size * inverse;
  const Vec square = x * x;
  const Vec e = exp_nonpositive(-2 * x);
  // Below 0.75, a continued fraction gives 1 - tanh(x) / x, so a tiny score keeps all its digits.
  // From there on, 1 - tanh(x) = 2e / (1 + e).
  const auto small = x < 0.75F;
  const Vec above = small ? square * fma(square, splat(14), splat(315)) : e + e;
  const Vec below = small ? fma(fma(square, splat(15), splat(420)), square, splat(945)) : 1 + e;
  const Vec bound = small ? size : splat(cap);
  return from_bits(bits_of(fma(-bound, above / below, bound)) | sign);
}

void cap(const Block& block, const Band& /*band*/, Index /*first_key*/, Scores& scores) {
  const float softcap = block.shape.softcap;
  const float inverse = 1 / softcap;
  const float scale = std::exchange(scores.scale, 1);
  for (float *at = scores.values, *end = at + scores.keys * scores.pitch; at < end; at += kLanes)
    store(at, capped(load(at) * scale, softcap, inverse));
}

void hide(const Block& block, const Band& band, Index first_key, Scores& scores) {
  hide_scores(scores, &block.rows->hide[band.first_row], first_key);
}

}  // namespace

Block::Block(Arena& arena, const BlockShape& of)
    : shape(of),
      query_words(round_up(words_for(shape.score_format, shape.key_widths[0]), kLanes) +
                  round_up(words_for(shape.score_format, shape.key_widths[1]), kLanes)),
      queries(arena.take<float>(shape.rows * query_words)),
      scores(arena.take<float>(shape.rows * shape.keys)),
      operand(arena.take<float>(std::max(kRowGroup * kRowPitch, kKeyTile / 2 * kPanel))),
      terms(arena.take<float>(keeps_probabilities(shape) ? 0 : shape.rows * kRowPitch)),
      sums(arena.take<float>(sums_of(shape))),
      query_steps(arena.take<float>(query_steps_of(shape))),
      rescale(arena.take<float>(shape.rows)),
      all_bands(arena.take<Band>(std::max(ceil_div(shape.rows, kBandRows), shape.heads))),
      buffer(buffer_for(arena, shape)) {}

AttentionBlock::AttentionBlock(Arena& arena, const BlockShape& shape) : block_(arena, shape) {
  if (shape.softcap > 0) adjustments_[adjustment_count_++] = cap;
  if (shape.bias_dtype) adjustments_[adjustment_count_++] = add_bias;
  if (shape.hides) adjustments_[adjustment_count_++] = hide;
}

void AttentionBlock::select_keys(Range tile) {
  for (Band& band : block_.bands)
    band.keys = std::clamp<Index>(band.most_visible - tile.begin, 0, tile.size());
  block_.widest = &block_.bands.back();
}

Index AttentionBlock::select_by_bias(const BiasColumns& columns) {
  block_.columns = &columns;
  block_.widest = block_.bands.data();
  for (Band& band : block_.bands) {
    scan_bias(block_, band);
    if (band.keys >= block_.widest->keys) block_.widest = &band;
  }
  return block_.widest->keys;
}

void AttentionBlock::clear_idle_bands(const State& state) const {
  for (const Band& band : block_.bands) {
    if (band.keys == 0)
      std::fill_n(state.out + band.first_row * state.pitch, band.rows * state.pitch, 0);
  }
}

void AttentionBlock::attend(const Tile& tile, const State& state, bool first, Prefetcher& ahead) {
  for (const Pass& pass : std::span(passes_).first(pass_count_))
    pass.scorer->score(block_, pass.span, tile.keys, ahead);
  update_softmax(tile.place.begin, state);
  accumulator_->accumulate(block_, tile.values, state, first, ahead);
}

void AttentionBlock::attend_streams(const KeyRows& rows, Range tile, StreamedRows next,
                                    const State& state, bool first) {
  const StreamedRows values{rows.values.row.data(), tile.size()};
  score_streams(block_, {rows.keys.row.data(), tile.size()}, values);
  for (Index head = 0; head < block_.shape.heads; ++head) {
    select_head(head);
    block_.bands[0].keys = tile.size();  // A task's keys end where the last row's do.
    update_softmax(tile.begin, state);
  }
  accumulate_streams(block_, values, next, state, first);
}

void AttentionBlock::update_softmax(Index first_key, const State& state) const {
  for (const Band& band : block_.bands) {
    if (band.keys == 0) continue;
    Mask mask;
    Scores scores{.values = band.scores,
                  .pitch = band.pitch,
                  .keys = band.keys,
                  .rows = band.rows,
                  .scale = scale_,
                  .mask = mask_of(band, *block_.rows, first_key, mask)};
    for (const Adjustment adjust : std::span(adjustments_).first(adjustment_count_))
      adjust(block_, band, first_key, scores);
    accumulator_->take_scores(block_, band, scores, state);
  }
}

void AttentionBlock::load_queries(const QueryRows& queries, Index rows, Index whole_rows,
                                  float scale) {
  // The queries take the scale's power of two, so that a product overflows only if its score does.
  const bool small = std::isnormal(scale) && std::abs(scale) < 1;
  const float power = small ? std::ldexp(1.0F, std::ilogb(scale)) : 1;
  scale_ = scale / power;

  const BlockShape& shape = block_.shape;
  const bool few_rows = has_few_rows(shape, whole_rows);
  is_streamed_ = reads_in_streams(shape, whole_rows);
  accumulator_ = is_streamed_ ? &exact_accumulator() : &accumulator_for(shape);
  block_.rows = &queries;
  for (Index head = 0; head < shape.heads; ++head) {
    cut_into_bands(
        head, rows,
        is_streamed_ || (few_rows && whole_rows <= kMaxDotVectors && keeps_probabilities(shape)));
    if (is_streamed_) {
      block_.bands[0].scores += head * kHeadRows * shape.keys;
      load_streamed_queries(block_, block_.bands[0], power);
    } else {
      start_passes(few_rows, power);
    }
  }
  estimate_work(few_rows);
}

void AttentionBlock::start_passes(bool few_rows, float power) {
  const BlockShape& shape = block_.shape;
  pass_count_ = 0;
  Index word = 0;
  const auto add_pass = [&](const Scorer& scorer, int span) {
    passes_[pass_count_++] = {&scorer, {span, word}};
    word += scorer.load_queries(block_, {span, word}, power);
  };
  if (few_rows) return add_pass(few_rows_scorer(), 0);
  if (shape.key_widths[0] > 0) add_pass(scorer_for(shape, 0), 0);
  if (shape.key_widths[1] > 0 || pass_count_ == 0) add_pass(scorer_for(shape, 1), 1);
}

/// With `dense_scores` there is one band, and a vector of its scores may hold several keys.
void AttentionBlock::cut_into_bands(Index head, Index rows, bool dense_scores) {
  block_.bands = {block_.all_bands + head, static_cast<std::size_t>(ceil_div(rows, kBandRows))};
  for (Index row = 0, most_visible = 0; row < rows; row += kBandRows) {
    const Index count = std::min(kBandRows, rows - row);
    const Index first_row = head * kHeadRows + row;
    Range seen_by_all = block_.rows->visible[first_row];
    for (const Range& own : std::span(block_.rows->visible).subspan(first_row, count)) {
      seen_by_all = {std::max(seen_by_all.begin, own.begin), std::min(seen_by_all.end, own.end)};
      most_visible = std::max(most_visible, own.end);
    }
    block_.bands[row / kBandRows] = {.first_row = first_row,
                                     .rows = count,
                                     .pitch = round_up(count, kLanes),
                                     .seen_by_all = seen_by_all,
                                     .most_visible = most_visible,
                                     .keys = 0,
                                     .has_bias = false,
                                     .queries = block_.queries + first_row * block_.query_words,
                                     .scores = block_.scores + row * block_.shape.keys};
  }
  if (dense_scores) block_.bands[0].pitch = dot_work(rows);
}

void AttentionBlock::estimate_work(bool few_rows) {
  const BlockShape& shape = block_.shape;
  const auto [width, rope_width] = shape.key_widths;
  const Index loaded_keys =
      few_rows || shape.block_scores || scores_in_place(shape, 0) ? 0 : width + rope_width;
  load_work_ = work_to_read(shape, kKeyTile * (loaded_keys + shape.value_width));

  Index key_words = block_.query_words;
  if (shape.integer_scores)
    key_words = words_for(Format::kIntegers, width) + words_for(shape.score_format, rope_width);
  if (shape.block_scores && !few_rows) key_words = words_for(Format::kIntegers, width + rope_width);
  const Index value_words =
      words_for(shape.integer_values ? Format::kIntegers : shape.value_format, shape.value_width);
  for (Index i = 0; const Band& band : block_.bands)
    band_work_[i++] = band.pitch * key_words + band.rows * value_words;
  const Band& first = block_.bands[0];
  if (few_rows)
    band_work_[0] =
        round_up(first.rows, first.rows > kMaxDotVectors ? 4 : dot_work(first.rows)) * key_words +
        first.rows * value_words;
}

Index AttentionBlock::work_for(Index keys) const {
  Index work = keys * load_work_ / kKeyTile;
  for (Index i = 0; const Band& band : block_.bands) work += band.keys * band_work_[i++] / kLanes;
  return work;
}

}  // namespace latenta::cpu::LATENTA_ISA
