// One block of query rows against one tile of keys: score, softmax, accumulate.
#pragma once

#include "core/arena.hpp"
#include "cpu/attention/attention.hpp"
#include "cpu/attention/online_softmax.hpp"
#include "cpu/load/prefetch.hpp"
#include "cpu/load/strips.hpp"

namespace latenta::cpu::LATENTA_ISA {

inline constexpr Index kMaxBlockRows = 256;

/// Values of a query that share a scale when it is rounded to int8.
inline constexpr Index kIntegerRun = 128;

struct BlockShape {
  Index rows;  ///< A multiple of kLanes
  Index keys;  ///< Of a tile
  DType query_dtype;
  DType dtype;  ///< Of keys and values
  std::array<Index, kSpans> key_widths;
  Index value_width;
  Format score_format;
  Format value_format;
  int probability_terms;
  std::optional<QuantisedKeys> quantised;
  bool integers;       ///< The products with the latent are in int8
  bool coded_queries;  ///< Their first span is int8, with a scale for each row
  bool hides;          ///< Each row has a byte for each key
  Index gap;           ///< Between the strips of stored rows
};

/// What each row of a block brings.
struct QueryRows {
  std::array<std::array<const std::byte*, kMaxBlockRows>, kSpans> values;
  std::array<Range, kMaxBlockRows> visible;
  std::array<const std::byte*, kMaxBlockRows> scale;  ///< With `coded_queries`
  std::array<const std::byte*, kMaxBlockRows> hide;   ///< With `hides`
};

/// A thread's scratch memory for the block that it works on. Rows are kept in panels of kPanel.
class AttentionBlock {
 public:
  AttentionBlock(Arena& arena, const BlockShape& shape);

  /// Starts a block, which `queries` must outlive. `whole_rows` picks the kernel.
  void load_queries(const QueryRows& queries, Index rows, Index whole_rows, float scale);

  /// Takes the keys at `keys`, stored at `stored`, into the state, and prefetches `next`.
  /// The `first` tile of a state replaces its output rather than adding to it.
  void attend(const KeyRows& stored, Range keys, const State& state, bool first,
              const PrefetchList& next);

 private:
  /// Up to kPanel rows.
  struct Panel {
    Index first_row;
    Index rows;
    Index pitch;
    Range seen_by_all;
    Index most_visible;  ///< Of this panel and those before it
    Index keys;          ///< Those of them in the current tile
    float* queries;      ///< [word][pitch], or as dot vectors if keys are read in place
    float* scores;       ///< [key][pitch]
  };

  /// Lays out one span of a panel's queries, and returns the words that it took.
  Index load_span(const Panel& panel, int span, float* tile) const;
  [[nodiscard]] Index work_for(Index keys) const;
  /// The first span of the keys, or the values, from the rows that hold them.
  [[nodiscard]] Source stored_as(const KeyRows& stored, Source source) const;
  void score_in_place(const KeyRows& stored, Index keys, Prefetcher& ahead);
  void score(const KeyRows& stored, Index keys, Prefetcher& ahead);
  [[nodiscard]] bool scores_stored_rows(int span) const;
  void score_stored_rows(const KeyRows& stored, int span, Index word, Index keys,
                         Prefetcher& ahead);
  void softmax(const Panel& panel, Index first_key, const State& state);
  void accumulate(const KeyRows& stored, Index keys, const State& state, bool first,
                  Prefetcher& ahead);

  /// Rounds each probability times its key's scale for `values`, into `terms_`.
  void weigh_probabilities(const Source& values) const;

  [[nodiscard]] bool weighs_probabilities() const {
    return shape_.quantised && shape_.value_format != Format::kFloat;
  }

  // The same with `shape_.integers`, for the first span.
  void round_queries(const Panel& panel, float power);
  void score_integers(const KeyRows& stored, Index keys, Prefetcher& ahead);
  void accumulate_integers(const KeyRows& stored, Index keys, const State& state, bool first,
                           Prefetcher& ahead);

  [[nodiscard]] Index integer_words() const {
    return shape_.integers ? words_for(Format::kIntegers, shape_.value_width) : 0;
  }

  [[nodiscard]] std::span<Panel> panels() const {
    return {panels_, static_cast<std::size_t>(panel_count_)};
  }

  BlockShape shape_;
  Index query_words_;
  float* queries_;
  float* scores_;
  float* operand_;      ///< The keys or values being multiplied
  float* terms_;        ///< The probabilities, as a matrix unit or 8-bit values need them
  float* sums_;         ///< Of one integer product
  float* query_steps_;  ///< [run][row]: what 1 stands for in a rounded query
  float* rescale_;
  Panel* panels_;
  PlainRoom room_;
  Index panel_count_ = 0;
  bool in_place_ = false;  ///< The rows are so few that keys are scored where they lie
  const QueryRows* rows_ = nullptr;
  float scale_ = 1;
};

}  // namespace latenta::cpu::LATENTA_ISA
