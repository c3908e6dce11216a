#include "cpu/attention/scorers.hpp"

#include <algorithm>

#include "cpu/matmul/dots.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// The product is exact, because `power` is a power of two.
void scale_words(Format format, float* words, Index count, float power) {
  for (Index i = 0; i < count; i += kLanes) {
    const Vec word = load(words + i);
    store(words + i, format == Format::kFloat
                         ? word * power
                         : make_pair(first_of_pair(word) * power, second_of_pair(word) * power));
  }
}

Source queries_of(const Block& block, const Band& band, int span) {
  return {block.shape.query_dtype, &block.rows->values[span][band.first_row], band.rows, 0,
          block.shape.key_widths[span]};
}

/// A block may have this many rows beyond kMaxDotVectors, which then get a pass of their own. The
/// matrix micro-kernel would pad them to a whole vector.
constexpr Index kFurtherRows = kLanes == 16 ? 8 : 0;

/// Reads each key once, where it is stored, and multiplies it with all of a few queries.
class FewRowsScorer final : public Scorer {
 public:
  [[nodiscard]] Index load_queries(const Block& block, QuerySpan /*span*/,
                                   float power) const override {
    const Format format = block.shape.score_format;
    const Band& band = block.bands[0];
    for (Index first = 0; first < band.rows; first += kMaxDotVectors) {
      const Index count = std::min(kMaxDotVectors, band.rows - first);
      float* const vectors = band.queries + first * block.query_words;
      Index taken = 0;
      for (int span = 0; span < kSpans; ++span) {
        load_dot_vectors(format, queries_of(block, band, span).with_rows(first, count),
                         vectors + taken);
        taken += dot_vector_words(format, count, block.shape.key_widths[span]);
      }
      scale_words(format, vectors, taken, power);
    }
    return block.query_words;
  }

  void score(const Block& block, QuerySpan /*span*/, const Spans& keys,
             Prefetcher& ahead) const override {
    const Band& band = block.bands[0];
    for (Index first = 0; first < band.rows; first += kMaxDotVectors) {
      const Index count = std::min(kMaxDotVectors, band.rows - first);
      // Further rows, and some accumulators, need a whole vector of rows for each key.
      const Index pitch = dot_work(count);
      float* const scores = pitch == band.pitch ? band.scores : block.operand;
      multiply(Dots{.format = block.shape.score_format,
                    .parts = keys,
                    .vectors = band.queries + first * block.query_words,
                    .count = count,
                    .c = scores},
               ahead);
      for (Index key = 0; pitch != band.pitch && key < keys[0].count; ++key)
        store(band.scores + key * band.pitch + first, load(scores + key * pitch));
    }
  }
};

/// The base of the scorers that use the matrix micro-kernel. The queries are its columns. The keys
/// are the operand that it broadcasts, so they need no transposing.
class MatrixScorer : public Scorer {
 public:
  [[nodiscard]] Index load_queries(const Block& block, QuerySpan span, float power) const final {
    const Format format = block.shape.score_format;
    const Index words = words_for(format, block.shape.key_widths[span.index]);
    const auto load_band = span.index == 0 && block.shape.coded_queries ? load_codes : load_values;
    for (const Band& band : block.bands) {
      load_band(block, band, queries_of(block, band, span.index), span.in(band));
      scale_words(format, span.in(band), words * band.pitch, power);
    }
    return words;
  }

 protected:
  ~MatrixScorer() = default;

  /// Describes the product of `keys`, which start at the tile's key `key`, with a band's queries.
  static Product product_of(const Block& block, const Band& band, QuerySpan span,
                            const Source& keys, Index key) {
    const Format format = block.shape.score_format;
    span.word += words_for(format, keys.first);
    return {.format = format,
            .rows = std::min(keys.count, band.keys - key),
            .columns = band.rows,
            .depth = words_for(format, keys.width),
            .a = block.operand,
            .b = span.in(band),
            .b_pitch = band.pitch,
            .c = band.scores + key * band.pitch,
            .c_pitch = band.pitch,
            .accumulate = span.word > 0};
  }

  /// Loads a few keys at a time, and multiplies them with each band while they are in L1.
  /// `adjust(product, band, key)` may add factors to each product.
  template <typename Adjust>
  static void load_and_score(const Block& block, QuerySpan span, const Source& keys,
                             Prefetcher& ahead, const Adjust& adjust) {
    // With a single vector of queries, 16 keys make one register tile.
    const Index together =
        !kHasMatrixUnit && kRegisters == 32 && block.shape.rows == kLanes ? 16 : kRowGroup;
    for (Index key = 0; key < keys.count; key += together) {
      const Source some = keys.with_rows(key, std::min(together, keys.count - key));
      block.buffer.load_rows(block.shape.score_format, some, block.operand, kRowPitch, ahead);
      for (const Band& band : block.bands) {
        if (key >= band.keys) continue;
        Product product = product_of(block, band, span, some, key);
        adjust(product, band, key);
        multiply(product, ahead);
      }
    }
  }

 private:
  static void load_values(const Block& block, const Band& band, Source queries, float* target) {
    Prefetcher nothing;
    load_columns(block.shape.score_format, queries, target, band.pitch, nothing);
  }

  /// Floats are scaled as they are loaded. Pairs hold the codes, and `query_steps` their scales.
  static void load_codes(const Block& block, const Band& band, Source queries, float* target) {
    const Index width = queries.width;
    queries.dtype = DType::kInt8;
    queries.scales = {&block.rows->scale[band.first_row], 0, width};
    for (Index row = 0; row < band.pitch; ++row)
      block.query_steps[band.first_row + row] = row < band.rows ? queries.factor_of(row, 0) : 0;
    for (; queries.first < width; queries.first += kDepth) {
      queries.width = std::min(kDepth, width - queries.first);
      load_values(block, band, queries,
                  target + words_for(block.shape.score_format, queries.first) * band.pitch);
    }
  }
};

/// Multiplies bfloat16 keys where they are stored.
class InPlaceScorer final : public MatrixScorer {
 public:
  void score(const Block& block, QuerySpan span, const Spans& keys,
             Prefetcher& ahead) const override {
    const Source& own = keys[span.index];
    for (const Band& band : block.bands) {
      Product product = product_of(block, band, span, own, 0);
      product.a_rows = own.rows;
      product.a_gap = own.gap;
      multiply(product, ahead);
    }
  }
};

/// Loads the keys as floats or as pairs of bfloat16. It dequantises 8-bit keys as it loads them.
class TileScorer final : public MatrixScorer {
 public:
  void score(const Block& block, QuerySpan span, const Spans& keys,
             Prefetcher& ahead) const override {
    const Index step = kDepth * values_per_word(block.shape.score_format);
    const Index width = keys[span.index].width;
    for (Index first = 0; first < width; first += step) {
      load_and_score(block, span,
                     keys[span.index].with_values(first, std::min(step, width - first)), ahead,
                     [](Product& /*product*/, const Band& /*band*/, Index /*key*/) {});
    }
  }
};

/// Multiplies 8-bit codes as bfloat16, which holds them exactly, and scales each group's sums.
template <bool kCodedQueries>
class CodeScorer final : public MatrixScorer {
 public:
  void score(const Block& block, QuerySpan span, const Spans& keys,
             Prefetcher& ahead) const override {
    const Source& codes = keys[span.index];
    const Index group = codes.scales.group;
    for (Index first = 0, width = 0; first < codes.width; first += width) {
      width = std::min({2 * kDepth, codes.width - first, group - first % group});
      const Source piece = codes.with_values(first, width);
      const std::array<float, kKeyTile> factors = factors_of(piece);
      load_and_score(block, span, piece, ahead, [&](Product& product, const Band& band, Index key) {
        product.factors = &factors[key];
        if constexpr (kCodedQueries) product.column_factors = block.query_steps + band.first_row;
      });
    }
  }
};

/// Takes keys that have no channels at all.
class ZeroScorer final : public MatrixScorer {
 public:
  void score(const Block& block, QuerySpan /*span*/, const Spans& /*keys*/,
             Prefetcher& /*ahead*/) const override {
    std::fill_n(block.scores, block.shape.rows / block.shape.heads * block.shape.keys, 0);
  }
};

template <typename Variant>
constexpr Variant kScorer{};

}  // namespace

bool has_few_rows(const BlockShape& shape, Index rows) {
  const Storage& keys = shape.key_storage;
  // Integers take a whole vector of rows in less time than floats take half of one.
  if (shape.block_scores && rows > kLanes / 4) return false;
  const bool takes_more = keys.gap == 0 && !keys.blocks;
  const Index most = kMaxDotVectors + (takes_more ? kFurtherRows : 0);
  const bool one_dtype = shape.key_widths[1] == 0 || keys.rope_dtype == keys.dtype;
  return rows <= (on_matrix_unit(shape.score_format) ? 4 : most) && !keys.has_codes() &&
         one_dtype && !shape.coded_queries &&
         (keys.gap == 0 || reads_strips(shape.score_format, keys.dtype, rows));
}

const Scorer& few_rows_scorer() { return kScorer<FewRowsScorer>; }

bool scores_in_place(const BlockShape& shape, int span) {
  const DType dtype = span == 0 ? shape.key_storage.dtype : shape.key_storage.rope_dtype;
  return shape.key_widths[span] > 0 &&
         multiplies_in_place(shape.score_format, dtype, shape.key_widths[span]);
}

const Scorer& scorer_for(const BlockShape& shape, int span) {
  if (shape.key_widths[span] == 0) return kScorer<ZeroScorer>;
  if (shape.block_scores) return block_scorer();
  if (span == 0 && shape.integer_scores) return integer_scorer();
  if constexpr (kBFloat16Format != Format::kFloat) {
    if (scores_in_place(shape, span)) return kScorer<InPlaceScorer>;
    if (span == 0 && shape.key_storage.has_codes() && shape.score_format != Format::kFloat) {
      if (shape.coded_queries) return kScorer<CodeScorer<true>>;
      return kScorer<CodeScorer<false>>;
    }
  }
  return kScorer<TileScorer>;
}

}  // namespace latenta::cpu::LATENTA_ISA
