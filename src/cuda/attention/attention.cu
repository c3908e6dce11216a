// The one way into attention on a GPU. It chooses a kernel and gives it its arguments.
#include <algorithm>

#include "core/arena.hpp"
#include "cuda/attention/attention.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

/// With more waves of splits than this, merging them costs more than their balance gains.
constexpr Index kSplitWaves = 4;

/// All heads share one key in a cache, whose first span is also the value.
bool is_latent(const KeySet& set) {
  return !set.values && set.kv_heads() == 1 && (set.given.block_table || set.given.indices);
}

KeyPlaces places_of(const KeySet& set) {
  const Segment& given = set.given;
  KeyPlaces places;
  places.page_size = static_cast<int>(set.keys.page_size());
  places.value_page_size =
      set.values ? static_cast<int>(set.values->page_size()) : places.page_size;
  places.room = static_cast<int>(std::min(set.capacity, kMaxCount));
  if (given.indices) {
    places.block_table = Strided(given.indices);
    places.k_lens = Strided(given.counts);
    places.sparse = true;
    places.entries = static_cast<int>(set.keys.slots());
    places.entry_keys = 1;
    places.bad_length = BadIndex::kSparseCount;
    places.bad_entry = BadIndex::kSparseSlot;
  } else if (given.block_table) {
    places.block_table = Strided(given.block_table);
    places.k_lens = Strided(given.seq_lens);
    places.entries = static_cast<int>(set.keys.rows.shape[0]);
    places.entry_keys = places.page_size;
    places.bad_offsets = set.values ? BadIndex::kPagedOffsets : BadIndex::kDecodeOffsets;
    places.bad_length = set.values ? BadIndex::kPagedLength : BadIndex::kDecodeLength;
    places.bad_entry = set.values ? BadIndex::kPagedPage : BadIndex::kDecodePage;
  } else {
    places.cu_seqlens_k = Strided(given.cu_seqlens_k);
    places.k_lens = Strided(given.k_lens);
    places.k_starts = Strided(given.k_starts);
    places.by_slot = set.has_cache();
  }
  return places;
}

GroupScales scales_of(const Heads& heads) {
  return {Strided(heads.scale), heads.scale ? 4 * heads.scale->strides[3] : 0,
          static_cast<int>(heads.group())};
}

bool suits_tensor_cores(const AttentionCall& call, const KeySet& set, const KeyPlaces& places) {
  const auto aligned = [](const TensorView& view) {
    return rows_are_aligned(view, view.rank - 1, kChunk);
  };
  const auto is_plain = [&](const Heads& heads) {
    return !heads.of_parts && heads.gap == 0 && aligned(heads.rows) && aligned(heads.rope);
  };
  // Queries in another dtype than the keys are float32 or int8, and must not be rounded.
  if (call.q.dtype == DType::kFloat32 || call.q_scale || !is_plain(set.keys)) return false;
  const std::optional<TensorView>& scale = set.keys.scale;
  const bool has_tile = is_latent(set)
                            ? !scale || scale->shape[3] == 1 || set.keys.group() % kScaleBlock == 0
                            : set.values && is_plain(*set.values) && !scale && !set.values->scale &&
                                  !places.sparse && !places.by_slot;
  return has_tile && aligned(call.q) && aligned(rope_queries(call)) &&
         rows_are_aligned(call.out, 2, 2 * size_of(call.out.dtype));
}

std::optional<AttentionChoice> choose(const AttentionCall& call, const KeySet& set,
                                      const Attention& a, const DeviceLimits& limits) {
  if (!suits_tensor_cores(call, set, a.places)) return std::nullopt;
  // Tiles sum in different orders, so an invariant row's tile must not depend on the batch.
  const Index queries = call.batch_invariant ? 1 : ceil_div(a.tokens, std::max(a.sequences, 1));
  return choose_attention({.latent = is_latent(set),
                           .key_widths = {a.key_widths[0], a.key_widths[1]},
                           .value_width = a.value_width,
                           .rows = queries * a.group,
                           .quantised = set.keys.scale.has_value()},
                          limits);
}

/// Returns the cache if it is read part by part. A sample is read as the real call is.
const Cache* cache_of_parts(const Heads& heads) {
  return heads.cache && decide(heads.of_parts) ? &*heads.cache : nullptr;
}

/// A sample gets the tile and the stages of the real call.
std::optional<AttentionChoice> decide_tile(std::optional<AttentionChoice> own) {
  const int tile = decide(Decision::kAttentionTile, own ? own->tile : kGeneral);
  if (tile == kGeneral) return std::nullopt;
  return AttentionChoice{.tile = tile,
                         .stages = decide(Decision::kOther, own ? own->stages : 0),
                         .resident = decide(Decision::kOther, own ? own->resident : 0)};
}

Index room_for_partials(const Attention& a) {
  const Index rows = Index{a.tokens} * a.heads;
  if (is_replaying()) return rows * ceil_div(a.places.room, a.tile_keys);
  const Index splits = std::min<Index>(
      kMaxSplits, ceil_div(a.places.room, a.batch_invariant ? kInvariantSplitKeys : a.tile_keys));
  if (splits <= 1) return 0;
  return std::min(rows * splits, a.batch_invariant ? Index{a.sequences} * kInvariantPartialRows
                                                   : kSplitWaves * a.workers * a.tile_rows);
}

/// Fills in what the call itself says.
Attention attention_of(const AttentionCall& call, const KeySet& set) {
  const Segment& mask = set.given;
  const Heads& values = set.values ? *set.values : set.keys;
  const TensorView q_rope = rope_queries(call);
  Attention a{};
  a.q[0] = Strided(call.q);
  a.q[1] = Strided(q_rope);
  a.q_scale = Strided(call.q_scale);
  a.k[0] = Strided(set.keys.rows);
  a.k[1] = Strided(set.keys.rope);
  a.v = Strided(values.rows);
  a.k_scale = scales_of(set.keys);
  a.v_scale = scales_of(values);
  a.key_gap = set.keys.gap;
  a.value_gap = values.gap;
  a.cu_seqlens_q = Strided(mask.cu_seqlens_q);
  a.places = places_of(set);
  a.out = Strided(call.out);
  a.lse = Strided(call.lse);
  a.max_logits = Strided(call.max_logits);
  a.raises_max_logits = call.raises_max_logits;
  a.sink = Strided(call.sink);
  a.causal = mask.causal;
  a.window = static_cast<int>(std::min(mask.window.value_or(kMaxCount), kMaxCount));
  a.visible = Strided(mask.visible);
  a.first_visible = Strided(mask.first_visible);
  a.hide = Strided(mask.hide);
  a.bias = Strided(mask.bias);
  a.bias_slopes = Strided(mask.bias_slopes);
  const auto covered = [&](int axis) {
    return static_cast<int>(
        std::min({mask.hide ? mask.hide->shape[axis] : kMaxCount,
                  mask.bias ? mask.bias->shape[axis + 1] : kMaxCount, kMaxCount}));
  };
  a.mask_queries = covered(1);
  a.mask_keys = covered(2);
  a.sequences = static_cast<int>(set.sequences);
  a.tokens = static_cast<int>(call.out.shape[0]);
  a.heads = static_cast<int>(call.out.shape[1]);
  a.kv_heads = static_cast<int>(set.kv_heads());
  a.group = a.heads / std::max(a.kv_heads, 1);
  a.key_widths[0] = static_cast<int>(call.q.shape[2]);
  a.key_widths[1] = static_cast<int>(q_rope.shape[2]);
  a.rope_step = set.keys.rope.shape[2] > 1 ? a.key_widths[1] : 0;
  a.value_width = static_cast<int>(call.out.shape[2]);
  a.scale = split_scale(call.scale, q_rope.dtype);
  if (call.softcap || mask.bias) {
    a.early_scale = a.scale.rest;
    a.scale = {a.scale.query, 1, kLog2E};
    a.softcap = call.softcap.value_or(0);
    a.inverse_softcap = 1 / call.softcap.value_or(1);
  }
  a.round_probabilities = call.round_probabilities;
  a.batch_invariant = call.batch_invariant;
  return a;
}

struct Setup {
  Setup(const AttentionCall& call, const DeviceLimits& limits, Arena& arena)
      : set(call, call.segments[0]),
        attention(attention_of(call, set)),
        choice(decide_tile(choose(call, set, attention, limits))),
        key_parts(cache_of_parts(set.keys)),
        value_parts(set.values ? cache_of_parts(*set.values) : key_parts) {
    Attention& a = attention;
    a.tile_rows = choice ? kAttentionTiles[choice->tile].rows() : kGeneralRows;
    a.tile_keys = choice ? kAttentionTiles[choice->tile].keys : kGeneralKeys;
    a.stages = choice ? choice->stages : 1;
    a.workers = limits.multiprocessors * (choice ? choice->resident : kGeneralResident);
    a.longest_split = is_replaying() ? sample_split(a.tile_keys) : static_cast<int>(kMaxCount);

    a.partial_rows = room_for_partials(a);
    a.partial_pitch = static_cast<int>(round_up(a.value_width, 8));
    a.header = arena.take<PlanHeader>(1);
    a.plans = arena.take<SequencePlan>(a.sequences);
    a.partial_outs = arena.take<float>(a.partial_rows * a.partial_pitch);
    a.partial_totals = arena.take<RowTotals>(a.partial_rows);
  }

  KeySet set;
  Attention attention;
  std::optional<AttentionChoice> choice;
  const Cache* key_parts;
  const Cache* value_parts;
};

std::size_t scratch_size(const AttentionCall& call, const Launch& launch) {
  Arena arena;
  const Setup setup(call, limits_of(launch), arena);
  return arena.workspace_size();
}

void run(const AttentionCall& call, const Launch& launch) {
  const Index rows = call.out.shape[0] * call.out.shape[1];
  if (rows == 0) return;
  const Gpu gpu(launch);
  Arena arena(launch.workspace);
  Setup setup(call, gpu.limits(), arena);
  Attention& a = setup.attention;
  a.error_word = gpu.error_word();
  run_plan(gpu, a);
  // Each task has a row of its own, in the result or among the partial rows.
  const Index blocks = std::min<Index>(a.workers, rows + a.partial_rows);
  if (!setup.choice) {
    run_general(gpu, a, blocks, setup.key_parts, setup.value_parts);
  } else if (is_latent(setup.set)) {
    run_latent_tile(gpu, setup.choice->tile, a, blocks);
  } else {
    run_head_tile(gpu, setup.choice->tile, a, blocks);
  }
  if (a.partial_rows > 0) run_merge(gpu, a);
}

}  // namespace

constinit const Kernel<AttentionCall> kAttention{run, scratch_size};

}  // namespace latenta::cuda
