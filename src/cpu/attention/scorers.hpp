// A scorer computes scores[key][row] = key . query. Each way to multiply them has its own type.
#pragma once

#include "cpu/attention/block.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// One span of the queries, as a block holds it.
struct QuerySpan {
  int index;
  Index word;  ///< Where it starts. A span that does not start at 0 adds to the scores.

  [[nodiscard]] float* in(const Band& band) const { return band.queries + word * band.pitch; }
};

/// Scorers have no state of their own.
class Scorer {
 public:
  /// Lays out the span of each band's queries, times `power`, which is a power of two. Returns the
  /// words that a row takes.
  [[nodiscard]] virtual Index load_queries(const Block& block, QuerySpan span,
                                           float power) const = 0;

  virtual void score(const Block& block, QuerySpan span, const Spans& keys,
                     Prefetcher& ahead) const = 0;

 protected:
  ~Scorer() = default;
};

/// Whether a block has so few rows that `few_rows_scorer` is the fastest.
bool has_few_rows(const BlockShape& shape, Index rows);

/// This scorer takes both spans at once.
const Scorer& few_rows_scorer();

/// Whether `scorer_for` multiplies a span's keys where they are stored, without loading them.
bool scores_in_place(const BlockShape& shape, int span);

const Scorer& scorer_for(const BlockShape& shape, int span);

const Scorer& integer_scorer();

const Scorer& block_scorer();

}  // namespace latenta::cpu::LATENTA_ISA
