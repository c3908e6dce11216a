// Attention of one block of query rows to one tile of keys: score, update the softmax, accumulate.
#pragma once

#include "cpu/attention/accumulators.hpp"
#include "cpu/attention/scorers.hpp"
#include "cpu/attention/streams.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// It chooses its scorers and its accumulator before it sees a block's keys.
class AttentionBlock {
 public:
  AttentionBlock(Arena& arena, const BlockShape& shape);

  /// Starts a block of `rows` for each key head, which `queries` must outlive. `whole_rows` chooses
  /// the scorers.
  void load_queries(const QueryRows& queries, Index rows, Index whole_rows, float scale);

  /// Makes the calls below work on the rows of one of the task's key heads.
  void select_head(Index head) { block_.bands = {block_.all_bands + head, block_.bands.size()}; }

  /// Starts a tile, and finds the keys in it that each band sees.
  void select_keys(Range tile);

  /// Takes from each band the last keys of the tile that its bias hides from all of its rows.
  /// Returns the most keys that a band has left. `columns` must outlive the tile.
  [[nodiscard]] Index select_by_bias(const BiasColumns& columns);

  /// Zeroes the output of each band that has no keys in the first tile of a state, as a bias may
  /// still show it later ones.
  void clear_idle_bands(const State& state) const;

  /// Estimates the work of `attend` for a tile of this many keys.
  [[nodiscard]] Index work_for(Index keys) const;

  /// Adds that tile to the state, and prefetches meanwhile. The `first` tile of a state
  /// replaces its output instead of adding to it.
  void attend(const Tile& tile, const State& state, bool first, Prefetcher& ahead);

  /// Says whether the block takes its tiles through `attend_streams`, and not the calls above.
  [[nodiscard]] bool is_streamed() const { return is_streamed_; }

  /// Adds a tile to the state, for all key heads. `next` has the keys that follow.
  void attend_streams(const KeyRows& rows, Range tile, StreamedRows next, const State& state,
                      bool first);

 private:
  /// A scorer, and the span that it takes.
  struct Pass {
    const Scorer* scorer;
    QuerySpan span;
  };

  /// Changes a band's scores before the softmax.
  using Adjustment = void (*)(const Block& block, const Band& band, Index first_key,
                              Scores& scores);

  void cut_into_bands(Index head, Index rows, bool dense_scores);
  void start_passes(bool few_rows, float power);
  void estimate_work(bool few_rows);

  void update_softmax(Index first_key, const State& state) const;

  Block block_;
  const Accumulator* accumulator_ = nullptr;
  std::array<Adjustment, 3> adjustments_{};
  int adjustment_count_ = 0;
  std::array<Pass, kSpans> passes_{};
  int pass_count_ = 0;
  float scale_ = 1;
  bool is_streamed_ = false;

  // These pace the prefetcher.
  Index load_work_ = 0;                                       ///< For kKeyTile keys
  std::array<Index, kMaxBlockRows / kBandRows> band_work_{};  ///< For kLanes keys
};

}  // namespace latenta::cpu::LATENTA_ISA
