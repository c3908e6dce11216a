#include "cpu/attention/attention_block.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/load/tile_loader.hpp"
#include "cpu/matmul/dots.hpp"
#include "cpu/matmul/matrix_unit.hpp"
#include "cpu/matmul/microkernel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

static_assert(kKeyTile / 2 <= 2 * kTermWords);

/// Exact, since `factor` is a power of two.
void scale_words(Format format, float* words, Index count, float factor) {
  for (Index i = 0; i < count; i += kLanes) {
    const Vec word = load(words + i);
    store(words + i, format == Format::kFloat
                         ? word * factor
                         : make_pair(first_of_pair(word) * factor, second_of_pair(word) * factor));
  }
}

}  // namespace

AttentionBlock::AttentionBlock(Arena& arena, const BlockShape& shape)
    : shape_(shape),
      query_words_(round_up(words_for(shape.score_format, shape.key_widths[0]), kLanes) +
                   round_up(words_for(shape.score_format, shape.key_widths[1]), kLanes)),
      queries_(arena.take<float>(shape.rows * query_words_)),
      scores_(arena.take<float>(shape.rows * shape.keys)),
      operand_(arena.take<float>(std::max(kRowGroup * kRowPitch, kKeyTile / 2 * kPanel))),
      terms_(arena.take<float>(on_matrix_unit(shape.value_format) || shape.integers ||
                                       weighs_probabilities()
                                   ? shape.rows * kRowPitch
                                   : 0)),
      sums_(arena.take<float>(shape.integers ? std::max(kRowGroup, kPanel) * kPanel : 0)),
      query_steps_(arena.take<float>(shape.integers ? shape.value_width / kIntegerRun * shape.rows
                                     : shape.coded_queries ? shape.rows
                                                           : 0)),
      rescale_(arena.take<float>(shape.rows)),
      panels_(arena.take<Panel>(ceil_div(shape.rows, kPanel))),
      room_(arena, shape.gap > 0 ? shape.keys : 0,
            shape.gap > 0 ? 4 * std::max(kRowGroup * kDepth, shape.keys * kPanel) : 0) {}

void AttentionBlock::load_queries(const QueryRows& queries, Index rows, Index whole_rows,
                                  float scale) {
  // The queries take the scale's power of two, so that a product overflows only if its score does.
  const bool small = std::isnormal(scale) && std::abs(scale) < 1;
  const float power = small ? std::ldexp(1.0F, std::ilogb(scale)) : 1;
  scale_ = scale / power;
  rows_ = &queries;
  const Range* visible = queries.visible.data();
  const Format format = shape_.score_format;
  in_place_ = whole_rows <= (on_matrix_unit(format) ? 4 : kMaxDotVectors) && !shape_.quantised &&
              (shape_.gap == 0 || reads_strips(format, shape_.dtype, whole_rows));
  panel_count_ = 0;
  for (Index row = 0, most_so_far = 0; row < rows; row += kPanel) {
    const Index count = std::min(kPanel, rows - row);
    Range seen_by_all = visible[row];
    for (const Range& own : std::span(visible + row, count)) {
      seen_by_all = {std::max(seen_by_all.begin, own.begin), std::min(seen_by_all.end, own.end)};
      most_so_far = std::max(most_so_far, own.end);
    }
    const Panel& panel = panels_[panel_count_++] = {
        .first_row = row,
        .rows = count,
        .pitch = in_place_ && !on_matrix_unit(shape_.value_format) ? dot_work(count)
                                                                   : round_up(count, kLanes),
        .seen_by_all = seen_by_all,
        .most_visible = most_so_far,
        .keys = 0,
        .queries = queries_ + row * query_words_,
        .scores = scores_ + row * shape_.keys};
    if (shape_.integers) round_queries(panel, power);
    float* const floats = panel.queries + integer_words() * panel.pitch;
    float* tile = floats;
    for (int span = shape_.integers ? 1 : 0; span < kSpans; ++span)
      tile += load_span(panel, span, tile);
    scale_words(format, floats, tile - floats, power);
  }
}

Index AttentionBlock::load_span(const Panel& panel, int span, float* tile) const {
  const Format format = shape_.score_format;
  const Index width = shape_.key_widths[span];
  Source source{shape_.query_dtype, &rows_->values[span][panel.first_row], panel.rows, 0, width};
  if (in_place_) {
    load_dot_vectors(format, source, tile);
    return dot_vector_words(format, panel.rows, width);
  }
  Prefetcher nothing;
  if (span == 0 && shape_.coded_queries) {
    // Floats take their scales here. Pairs hold the codes, and their scales wait for the sums.
    source.dtype = DType::kInt8;
    source.scales = {&rows_->scale[panel.first_row], 0, std::max<Index>(width, 1)};
    for (Index row = 0; row < panel.pitch; ++row)
      query_steps_[panel.first_row + row] = row < panel.rows ? source.factor_of(row, 0) : 0;
    for (; source.first < width; source.first += kDepth) {
      source.width = std::min(kDepth, width - source.first);
      load_columns(format, source, tile + words_for(format, source.first) * panel.pitch,
                   panel.pitch, nothing);
    }
  } else {
    load_columns(format, source, tile, panel.pitch, nothing);
  }
  return words_for(format, width) * panel.pitch;
}

void AttentionBlock::attend(const KeyRows& stored, Range keys, const State& state, bool first,
                            const PrefetchList& next) {
  for (Panel& panel : panels())
    panel.keys = std::clamp<Index>(panel.most_visible - keys.begin, 0, keys.size());
  Prefetcher ahead = next.spread_over(work_for(keys.size()));
  if (in_place_) {
    score_in_place(stored, keys.size(), ahead);
  } else {
    if (shape_.integers) score_integers(stored, keys.size(), ahead);
    score(stored, keys.size(), ahead);
  }
  for (const Panel& panel : panels()) softmax(panel, keys.begin, state);
  if (shape_.integers) {
    accumulate_integers(stored, keys.size(), state, first, ahead);
  } else {
    accumulate(stored, keys.size(), state, first, ahead);
  }
}

Index AttentionBlock::work_for(Index keys) const {
  const Index value_words =
      words_for(shape_.integers ? Format::kIntegers : shape_.value_format, shape_.value_width);
  const Index key_words =
      shape_.integers ? integer_words() + words_for(shape_.score_format, shape_.key_widths[1])
                      : query_words_;
  const Index loaded =
      shape_.value_width +
      (in_place_ || scores_stored_rows(0) ? 0 : shape_.key_widths[0] + shape_.key_widths[1]);
  Index work = shape_.quantised && !shape_.integers && !weighs_probabilities()
                   ? work_to_widen(keys * loaded)
                   : work_to_load(keys * loaded * (shape_.integers ? 1 : size_of(shape_.dtype)));
  for (const Panel& panel : panels()) {
    const Index scored = in_place_ ? dot_work(panel.rows) : panel.pitch;
    work += panel.keys * (scored * key_words + panel.rows * value_words) / kLanes;
  }
  return work;
}

Source AttentionBlock::stored_as(const KeyRows& stored, Source source) const {
  source.gap = shape_.gap;
  if (shape_.quantised) {
    source.dtype = shape_.quantised->dtype;
    source.scales = shape_.quantised->scales;
    source.scales.rows = stored.scale.data();
  }
  return source;
}

void AttentionBlock::score_in_place(const KeyRows& stored, Index keys, Prefetcher& ahead) {
  const auto span = [&](int i) {
    return Source{shape_.dtype, stored.key[i].data(), keys, 0, shape_.key_widths[i], {},
                  shape_.gap};
  };
  const std::array spans{span(0), span(1)};
  const Panel& panel = panels_[0];
  multiply(Dots{.format = shape_.score_format,
                .parts = spans,
                .vectors = panel.queries,
                .count = panel.rows,
                .c = panel.scores},
           ahead);
  // A matrix unit takes whole vectors of rows.
  const Index pitch = dot_work(panel.rows);
  for (Index key = keys - 1; kHasMatrixUnit && pitch < panel.pitch && key > 0; --key)
    store(panel.scores + key * panel.pitch, load(panel.scores + key * pitch));
}

bool AttentionBlock::scores_stored_rows(int span) const {
  return shape_.key_widths[span] > 0 && (span > 0 || !shape_.quantised) &&
         multiplies_in_place(shape_.score_format, shape_.dtype, shape_.key_widths[span]);
}

void AttentionBlock::score_stored_rows(const KeyRows& stored, int span, Index word, Index keys,
                                       Prefetcher& ahead) {
  for (const Panel& panel : panels()) {
    multiply(Product{.format = shape_.score_format,
                     .rows = std::min(keys, panel.keys),
                     .columns = panel.rows,
                     .depth = words_for(shape_.score_format, shape_.key_widths[span]),
                     .a = nullptr,
                     .a_rows = stored.key[span].data(),
                     .a_gap = shape_.gap,
                     .b = panel.queries + word * panel.pitch,
                     .b_pitch = panel.pitch,
                     .c = panel.scores,
                     .c_pitch = panel.pitch,
                     .accumulate = word > 0},
             ahead);
  }
}

// scores[key][row] = keys . queries^T. Keys are the broadcast operand, so they need no transposing.
void AttentionBlock::score(const KeyRows& stored, Index keys, Prefetcher& ahead) {
  const Format format = shape_.score_format;
  if (query_words_ == 0) std::memset(scores_, 0, shape_.rows * shape_.keys * sizeof(float));
  Index word = integer_words();
  for (int span = shape_.integers ? 1 : 0; span < kSpans; ++span) {
    if (scores_stored_rows(span)) {
      score_stored_rows(stored, span, word, keys, ahead);
      word += words_for(format, shape_.key_widths[span]);
      continue;
    }
    for (Index first = 0; first < shape_.key_widths[span];) {
      Index width = std::min(kDepth * values_per_word(format), shape_.key_widths[span] - first);
      const bool codes = span == 0 && shape_.quantised && format != Format::kFloat;
      if (codes)
        width = std::min(width,
                         shape_.quantised->scales.group - first % shape_.quantised->scales.group);
      Source source{shape_.dtype, stored.key[span].data(), keys, first, width, {}, shape_.gap};
      if (span == 0) source = stored_as(stored, source);
      std::array<float, kKeyTile> factors;
      for (Index key = 0, place = codes ? source.first_scale() : 0; codes && key < keys; ++key)
        factors[key] = source.factor_of(key, place);
      const Index together =
          !kHasMatrixUnit && kRegisters == 32 && shape_.rows == kLanes ? 16 : kRowGroup;  // A tile
      const bool as_they_lie = source.gap == 0 || loads_rows_of_strips(format, source);
      for (Index key = 0; key < keys; key += together) {
        const Index count = std::min(together, keys - key);
        const Source some = source.with_rows(key, count);
        load_rows(format, as_they_lie ? some : room_.plain(some, ahead), operand_, kRowPitch,
                  ahead);
        for (const Panel& panel : panels()) {
          if (key >= panel.keys) continue;
          multiply(
              Product{.format = format,
                      .rows = std::min(count, panel.keys - key),
                      .columns = panel.rows,
                      .depth = words_for(format, width),
                      .a = operand_,
                      .b = panel.queries + word * panel.pitch,
                      .b_pitch = panel.pitch,
                      .c = panel.scores + key * panel.pitch,
                      .c_pitch = panel.pitch,
                      .accumulate = word > 0,
                      .factors = codes ? &factors[key] : nullptr,
                      .column_factors =
                          codes && shape_.coded_queries ? query_steps_ + panel.first_row : nullptr},
              ahead);
        }
      }
      first += width;
      word += words_for(format, width);
    }
  }
}

void AttentionBlock::softmax(const Panel& panel, Index first_key, const State& state) {
  if (panel.keys == 0) return;
  const bool masked =
      first_key < panel.seen_by_all.begin || first_key + panel.keys > panel.seen_by_all.end;
  const auto in_tile = [&](Index key) {
    return static_cast<float>(std::clamp<Index>(key - first_key, 0, panel.keys));
  };
  Mask mask;
  for (Index row = 0; masked && row < panel.pitch; ++row) {
    const Range own = row < panel.rows ? rows_->visible[panel.first_row + row] : Range{};
    mask.begin[row] = in_tile(own.begin);
    mask.end[row] = in_tile(own.end);
  }
  Scores scores{.values = panel.scores,
                .pitch = panel.pitch,
                .keys = panel.keys,
                .rows = panel.rows,
                .scale = scale_,
                .mask = masked ? &mask : nullptr,
                .rounded = shape_.value_format != Format::kFloat && shape_.probability_terms == 1};
  if (shape_.hides) hide_scores(scores, &rows_->hide[panel.first_row], first_key);
  const bool split = on_matrix_unit(shape_.value_format);
  update_softmax(scores, split || weighs_probabilities() ? Format::kFloat : shape_.value_format,
                 state, panel.first_row, rescale_ + panel.first_row);
  if constexpr (kHasMatrixUnit) {
    if (split)
      split_into_terms(panel.scores, panel.keys, panel.pitch, shape_.probability_terms,
                       terms_ + panel.first_row * kRowPitch);
  }
}

void AttentionBlock::weigh_probabilities(const Source& values) const {
  std::array<float, kKeyTile> factors;
  for (Index key = 0, place = values.first_scale(); key < values.count; ++key)
    factors[key] = values.factor_of(key, place);
  if (values.count % 2 != 0) factors[values.count] = 0;
  for (const Panel& panel : panels()) {
    const Index pitch = panel.pitch;
    for (Index row = 0; row < pitch; row += kLanes) {
      const float* from = panel.scores + row;
      float* to = terms_ + panel.first_row * kRowPitch + row;
      for (Index key = 0, end = panel.keys; key < end; key += 2, from += 2 * pitch, to += pitch)
        store(to,
              round_sum_terms(load(from) * factors[key], load(from + pitch) * factors[key + 1]));
    }
  }
}

// out[row][value] = rescale[row] * out + probabilities . values, for one panel of values at a time.
void AttentionBlock::accumulate(const KeyRows& stored, Index keys, const State& state, bool first,
                                Prefetcher& ahead) {
  const Format format = shape_.value_format;
  const bool split = on_matrix_unit(format);
  for (Index value = 0; value < shape_.value_width; value += kPanel) {
    const Index width = std::min(kPanel, shape_.value_width - value);
    const Source values =
        stored_as(stored, {shape_.dtype, stored.value.data(), keys, value, width});
    if (weighs_probabilities() && value % values.scales.group == 0) weigh_probabilities(values);
    // The last panel of rows sees every key, so it is the one to lay the values out.
    for (Index i = panel_count_ - 1; i >= 0 && panels_[i].keys > 0; --i) {
      const Panel& panel = panels_[i];
      const Product product{.format = format,
                            .rows = panel.rows,
                            .columns = width,
                            .depth = words_for(format, panel.keys),
                            .a = split || weighs_probabilities()
                                     ? terms_ + panel.first_row * kRowPitch
                                     : panel.scores,
                            .a_step = split ? 0 : probability_step(panel.pitch, format),
                            .b = operand_,
                            .b_pitch = kPanel,
                            .c = state.out + panel.first_row * state.pitch + value,
                            .c_pitch = state.pitch,
                            .accumulate = !first,
                            .rescale = rescale_ + panel.first_row,
                            .shares_b = panel_count_ > 1,
                            .terms = shape_.probability_terms};
      if (i + 1 == panel_count_) {
        load_and_multiply(
            loads_panel_of_strips(values, product) ? values : room_.plain(values, ahead), product,
            ahead);
      } else {
        multiply(product, ahead);
      }
    }
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
