// Attention in three launches, for any source of keys. `plan` reads the lengths on the device and
// cuts the work into tasks: a block of rows that share their keys, and a split of those keys. The
// blocks of a tensor-core or general kernel then draw tasks until none is left, and `merge` joins
// the splits. No grid depends on a length, so a captured graph stays right when lengths change.
#pragma once

#include <algorithm>

#include "core/attention_options.hpp"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/backend.hpp"
#include "cuda/gpu.hpp"
#include "format/strips.hpp"

namespace latenta::cuda {

/// Where the keys are. Either `block_table`, perhaps with `k_lens`; or `cu_seqlens_k`, or `k_lens`.
struct KeyPlaces {
  Strided block_table;
  Strided cu_seqlens_k;
  Strided k_lens;
  Strided k_starts;
  bool sparse = false;  ///< The table's entries are slots, or negative for none; otherwise pages
  int entries = 0;      ///< That the cache has
  int entry_keys = 0;
  int page_size = 0;
  int room = 0;  ///< Where keys must end
  BadIndex bad_offsets = BadIndex::kVarlenQueryOffsets;
  BadIndex bad_length = BadIndex::kVarlenLength;
  BadIndex bad_entry = BadIndex::kNone;

  KeyPlaces() = default;

  /// In `pages` [pages, page_size, ...], by the rows of `table`.
  KeyPlaces(const TensorView& table, const TensorView& pages, bool of_slots)
      : block_table(table),
        sparse(of_slots),
        entries(static_cast<int>(pages.shape[0] * (sparse ? pages.shape[1] : 1))),
        entry_keys(static_cast<int>(sparse ? 1 : pages.shape[1])),
        page_size(static_cast<int>(pages.shape[1])),
        room(static_cast<int>(std::min(table.shape[1] * entry_keys, kMaxCount))) {}
};

/// One call. Keys and values have the axes [page or sequence, row, head, channel].
struct AttentionCall {
  std::array<TensorView, 2> q;
  std::array<TensorView, 2> k;
  TensorView v;
  std::optional<TensorView> k_scale{};  ///< [page, row, group], if k[0] is 8-bit; it is then v too
  std::optional<TensorView> cu_seqlens_q;
  KeyPlaces places;
  Index sequences;
  AttentionOptions options;
  TensorView out;
  TensorView lse;
  const LatentCache* of_parts = nullptr;  ///< If `k` are the pages of rows that are made of parts
  Index gap = 0;                          ///< Between the strips of a row, in the NZ layout
  bool latent = false;                    ///< The values are the first span of the keys
};

struct Counts {
  Index tasks;
  Index partial_rows;  ///< Written by the tasks of split sequences
  Index merged_rows;   ///< Of split sequences
};

struct SequencePlan {
  Counts before;  ///< Of all earlier sequences
  int first_token;
  int tokens;  ///< 0 if its lengths are bad
  int first_key;
  int keys;
  int skipped;  ///< Keys before every token's window, which are in no split
  int split_keys;
  int splits;
};

struct PlanHeader {
  Counts total;
  unsigned tickets;  ///< Tasks drawn after each block's first
};

/// The most splits of a sequence. Batch invariance cannot look at the others to bound its partial
/// rows, so it bounds those of each sequence.
inline constexpr int kMaxSplits = 128;
inline constexpr int kInvariantPartialRows = 1024;
inline constexpr int kInvariantSplitKeys = 512;

/// What all three kernels are given.
struct Attention {
  Strided q[2];
  Strided k[2];
  Strided v;
  Strided k_scale;
  Strided cu_seqlens_q;
  KeyPlaces places;
  Strided out;
  Strided lse;
  Strided sink;
  Strided max_logits;
  Strided visible;
  Strided first_visible;
  Strided hide;
  Strided q_scale;
  Index gap;
  int hide_queries;
  int hide_keys;
  int sequences;
  int tokens;
  int heads;
  int kv_heads;
  int group;  ///< Heads that share a key
  int key_widths[2];
  int value_width;
  int scale_width;  ///< Channels that share one of `k_scale`
  int window;       ///< Without one, more keys than any sequence has
  ScoreScale scale;
  bool causal;
  bool round_probabilities;
  bool batch_invariant;

  int tile_rows;
  int tile_keys;
  int stages;
  int workers;        ///< Blocks that run at once
  int longest_split;  ///< In keys. Only a sample has a limit, so that even a short one is merged

  PlanHeader* header;
  SequencePlan* plans;
  Index partial_rows;  ///< That there is room for
  int partial_pitch;
  float* partial_outs;
  RowTotals* partial_totals;
  std::int32_t* error_word;
};

LATENTA_DEVICE void store_totals(const Attention& a, int token, int head, RowTotals totals) {
  a.lse.number(token, head) = totals.lse();
  if (a.max_logits.present)
    a.max_logits.number(token, head) = totals.sum > 0 ? totals.largest : totals.lse();
}

/// What a head's sink adds to the sum of a whole row.
LATENTA_DEVICE float sink_weight(const Attention& a, int head, RowTotals totals) {
  return a.sink.present ? fast_exp2((a.sink.number(head) - totals.largest) * kLog2E) : 0;
}

/// Launches kAttentionTiles[tile]. Each operator builds the tiles that it can use.
using RunTile = void (*)(const Gpu& gpu, int tile, const Attention& attention, Index blocks);

std::size_t attention_workspace_size(const AttentionCall& call, const Launch& launch);
void attend(const AttentionCall& call, const Launch& launch, RunTile run_tile);

// The other kernels that `attend` launches.

void run_plan(const Gpu& gpu, const Attention& attention);
void run_general(const Gpu& gpu, const Attention& attention, Index blocks);
void run_general(const Gpu& gpu, const Attention& attention, Index blocks,
                 const LatentCache& of_parts);
void run_merge(const Gpu& gpu, const Attention& attention);

}  // namespace latenta::cuda
