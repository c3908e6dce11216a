// Attention in three launches, for any source of keys. `plan` reads the lengths on the device and
// cuts the work into tasks: a block of rows that share their keys, and a split of those keys. The
// blocks of a tensor-core or general kernel then draw tasks until none is left, and `merge` joins
// the splits. No grid depends on a length, so a captured graph stays right when lengths change.
#pragma once

#include "core/arena.hpp"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/backend.hpp"
#include "cuda/gpu.hpp"
#include "cuda/load/tile_parts.hpp"
#include "format/key_set.hpp"

namespace latenta::cuda {

/// Names the rows of the keys: `block_table`, perhaps with `k_lens`; or `cu_seqlens_k`; or
/// `k_lens`.
struct KeyPlaces {
  Strided block_table;
  Strided cu_seqlens_k;
  Strided k_lens;
  Strided k_starts;
  bool sparse = false;  ///< The table's entries are slots, or negative for none; otherwise pages
  /// The keys are packed or padded, and a cache holds them or their values. A key's slot then
  /// gives its page, and packed keys may end before `room`.
  bool by_slot = false;
  int entries = 0;  ///< That the cache has
  int entry_keys = 0;
  int page_size = 0;
  int value_page_size = 0;
  int room = 0;  ///< Where keys must end
  BadIndex bad_offsets = BadIndex::kVarlenQueryOffsets;
  BadIndex bad_length = BadIndex::kVarlenLength;
  BadIndex bad_entry = BadIndex::kNone;
};

/// The scales of 8-bit keys or values.
struct GroupScales {
  Strided rows;   ///< [page, row, head]
  Index step;     ///< Bytes from one group's scale to the next
  int width;      ///< Channels in a group
  int per_block;  ///< Groups in kScaleBlock channels, times 2^16 and rounded up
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

/// What all three kernels are given. Keys and values have the axes [page, row, head].
struct Attention {
  Strided q[2];
  Strided k[2];
  Strided v;
  GroupScales k_scale;
  GroupScales v_scale;
  TileParts parts;  ///< In place of the views above, for a tile that reads parts
  Strided cu_seqlens_q;
  KeyPlaces places;
  Strided out;
  Strided lse;
  Strided sink;
  Strided max_logits;
  Strided visible;
  Strided first_visible;
  Strided hide;
  Strided bias;
  Strided bias_slopes;
  Strided q_scale;
  Index key_gap;  ///< Between the strips of a row, in the NZ layout
  Index value_gap;
  int mask_queries;  ///< That both `hide` and `bias` cover
  int mask_keys;
  int sequences;
  int tokens;
  int heads;
  int kv_heads;
  int group;  ///< Heads that share a key
  int key_widths[2];
  int value_width;
  int rope_step;  ///< Channels from one head's rope to the next, in a row of a cache
  int window;     ///< Without one, more keys than any sequence has
  ScoreScale scale;
  /// If it is not 0, each product is multiplied by this and adjusted. `scale.rest` is then 1.
  float early_scale;
  float softcap;  ///< 0 for none
  float inverse_softcap;
  bool causal;
  bool round_probabilities;
  bool batch_invariant;
  bool raises_max_logits;

  int tile_rows;
  int tile_keys;
  int stages;
  int workers;        ///< Blocks that run at once
  int longest_split;  ///< In keys. Only a sample, and Hopper's kernel, have a limit.

  PlanHeader* header;
  SequencePlan* plans;
  Index partial_rows;  ///< That there is room for
  int partial_pitch;
  int merging_lanes;  ///< Of a warp, along the columns. It is a power of two.
  float* partial_outs;
  RowTotals* partial_totals;
  std::int32_t* error_word;
};

/// Returns the scaled, capped score of a product. Only with `early_scale`.
LATENTA_DEVICE float capped_score(const Attention& a, float product) {
  const float score = product * a.early_scale;
  return a.softcap > 0 ? a.softcap * tanhf(score * a.inverse_softcap) : score;
}

LATENTA_DEVICE void store_totals(const Attention& a, int token, int head, RowTotals totals) {
  if (a.lse.present) a.lse.number(token, head) = totals.lse();
  if (!a.max_logits.present) return;
  const float largest = totals.sum > 0 ? totals.largest : totals.lse();
  float& stored = a.max_logits.number(token, head);
  const bool is_nan = !(largest >= -kInfinity);
  if (!a.raises_max_logits || largest > stored || is_nan) stored = largest;
}

/// What a head's sink adds to the sum of a whole row.
LATENTA_DEVICE float sink_weight(const Attention& a, int head, RowTotals totals) {
  return a.sink.present ? fast_exp2((a.sink.number(head) - totals.largest) * kLog2E) : 0;
}

/// One call's choice of a kernel, and its scratch memory.
struct AttentionSetup {
  AttentionSetup(const AttentionCall& call, const DeviceLimits& limits, Arena& arena);

  /// This is the launch between the plan and the merge.
  void attend(const Gpu& gpu) const;

  KeySet set;
  Attention attention;
  std::optional<AttentionChoice> choice;
  const Cache* key_parts;
  const Cache* value_parts;
};

void run_plan(const Gpu& gpu, const Attention& attention);

/// Each family of tiles has a file, so that they compile side by side.
enum class TileFamily : std::uint8_t { kLatent, kHeads, kCoded, kHopper };

constexpr TileFamily family_of(const AttentionTile& tile) {
  if (tile.hopper) return TileFamily::kHopper;
  if (tile.stored != Stored::kValues) return TileFamily::kCoded;
  return tile.latent ? TileFamily::kLatent : TileFamily::kHeads;
}

/// These launch kAttentionTiles[tile].
void run_hopper_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks);
void run_coded_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks);
void run_latent_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks);
void run_head_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks);
/// `keys` and `values` are the caches that are read part by part; null for rows that are not.
void run_general(const Gpu& gpu, const Attention& attention, Index blocks, const Cache* keys,
                 const Cache* values);

/// Returns the most lanes along the columns that still give each of `warps` some part of `rows`.
int merging_lanes(const Attention& attention, Index rows, Index warps);
void run_merge(const Gpu& gpu, const Attention& attention);

}  // namespace latenta::cuda
