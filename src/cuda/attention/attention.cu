// The one way into attention on a GPU. It chooses a kernel and gives it its arguments.
#include <algorithm>

#include "core/arena.hpp"
#include "core/message.hpp"
#include "cuda/attention/attention.cuh"
#include "cuda/hopper/tensor_map.hpp"
#include "cuda/ops/kernels.hpp"
#include "latenta/error.hpp"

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
          static_cast<int>(heads.group()),
          static_cast<int>(ceil_div(Index{kScaleBlock} << 16, heads.group()))};
}

bool is_aligned(const TensorView& view) { return rows_are_aligned(view, view.rank - 1, kChunk); }

/// Returns nothing if no tile can read these keys or values as `dtype`.
std::optional<Stored> stored_as(const Heads& heads, DType dtype) {
  if (heads.of_parts) return Stored::kParts;
  if (!is_aligned(heads.rows) || !is_aligned(heads.rope)) return std::nullopt;
  if (heads.rope.shape[3] > 0 && heads.rope.dtype != dtype) return std::nullopt;
  if (!heads.scale)
    return heads.rows.dtype == dtype ? std::optional(Stored::kValues) : std::nullopt;
  const bool whole_blocks = heads.scale->shape[3] == 1 || heads.group() % kScaleBlock == 0;
  return whole_blocks ? std::optional(Stored::kScaled) : std::nullopt;
}

/// Says whether a tile with keys and values for each head can take the call.
bool suits_head_tiles(const KeySet& set, const Attention& a, Stored keys) {
  const bool has_codes = keys == Stored::kScaled || a.q_scale.present;
  return set.values && stored_as(*set.values, a.q[1].dtype) == keys && keys != Stored::kParts &&
         !a.places.sparse && !a.places.by_slot && (!has_codes || a.key_widths[1] == 0);
}

std::optional<TileParts> parts_for(const KeySet& set, DType dtype, const AttentionTile& tile) {
  if (!set.keys.cache) return std::nullopt;
  return tile_parts(set.keys.cache->format, dtype, tile.width, tile.depth);
}

/// Returns "hopper", "hopper_tma" or nothing.
std::string_view wanted_kernels(const DeviceLimits& limits) {
  const std::string_view wanted = environment("LATENTA_CUDA_KERNELS");
  if (!wanted.empty() && wanted != "hopper" && wanted != "hopper_tma") {
    throw Error(Error::Kind::kValue,
                message("LATENTA_CUDA_KERNELS must be hopper or hopper_tma, got ", wanted));
  }
  if (!wanted.empty() && limits.major != 9) {
    throw Error(Error::Kind::kValue,
                message("LATENTA_CUDA_KERNELS=", wanted, " needs a GPU of compute capability 9.0"));
  }
  return wanted;
}

/// `wgmma` adds to the output where it is, and truncates that sum for each 16 keys and each term. A
/// split of this many keys loses at most a sixteenth of what rounding the result may.
int longest_hopper_split(DType out) { return out == DType::kBFloat16 ? 16384 : 2048; }

/// Fewer rows are bound by memory on any tile. More splits would need too much scratch memory.
bool suits_hopper(const Attention& a, const AttentionNeeds& needs) {
  constexpr Index kMostSplits = 16;
  return needs.latent && needs.rows > 32 && !a.q_scale.present && !a.batch_invariant &&
         (needs.stored == Stored::kValues || a.q[1].dtype == DType::kBFloat16) &&
         a.out.dtype != DType::kFloat32 &&
         a.places.room <= kMostSplits * longest_hopper_split(a.out.dtype);
}

/// Its boxes are whole rows of a tile, within one page.
bool suits_tma(const Attention& a, const AttentionNeeds& needs) {
  const auto has_map = [&](const Strided& rows) {
    return rows.strides[1] > 0 && (rows.strides[0] > 0 || a.places.entries == 1) &&
           std::max(rows.strides[0], rows.strides[1] * a.places.page_size) < Index{1} << 40;
  };
  return needs.stored == Stored::kValues && !a.places.sparse && a.key_gap == 0 &&
         a.places.page_size % kBoxRows == 0 && needs.key_widths == std::array<Index, 2>{512, 64} &&
         has_map(a.k[0]) && has_map(a.k[1]);
}

/// For a tile that reads parts, it also fills in `a.parts`.
std::optional<AttentionChoice> choose(const AttentionCall& call, const KeySet& set, Attention& a,
                                      const DeviceLimits& limits) {
  // float32 queries must not be rounded.
  const DType dtype = a.q[1].dtype;
  const std::optional<Stored> stored = stored_as(set.keys, dtype);
  const bool latent = is_latent(set);
  if (dtype == DType::kFloat32 || !stored || (!latent && !suits_head_tiles(set, a, *stored)) ||
      !is_aligned(call.q) || !is_aligned(rope_queries(call)) ||
      !rows_are_aligned(call.out, 2, 2 * size_of(call.out.dtype)))
    return std::nullopt;
  // Tiles sum in different orders, so an invariant row's tile must not depend on the batch. A
  // latent tile is then chosen as for decode, and any other as for prefill.
  const Index usual_queries = ceil_div(a.tokens, std::max(a.sequences, 1));
  const Index queries = !call.batch_invariant ? usual_queries : latent ? 1 : kMaxCount;
  AttentionNeeds needs{.latent = latent,
                       .key_widths = {a.key_widths[0], a.key_widths[1]},
                       .value_width = a.value_width,
                       .rows = queries * a.group,
                       .stored = *stored};
  const std::string_view wanted = wanted_kernels(limits);
  needs.hopper = !wanted.empty() && suits_hopper(a, needs);
  needs.tma = needs.hopper && wanted == "hopper_tma" && suits_tma(a, needs);
  const std::optional<AttentionChoice> choice = choose_attention(needs, limits);
  if (!choice || stored != Stored::kParts) return choice;
  const std::optional<TileParts> parts = parts_for(set, dtype, kAttentionTiles[choice->tile]);
  a.parts = parts.value_or(TileParts{});
  return parts ? choice : std::nullopt;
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
  const Index most = a.batch_invariant ? Index{a.sequences} * kInvariantPartialRows
                                       : kSplitWaves * a.workers * a.tile_rows;
  const Index forced = ceil_div(a.places.room, a.longest_split);
  return std::max(std::min(rows * splits, most), forced > 1 ? rows * forced : 0);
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

std::size_t scratch_size(const AttentionCall& call, const Launch& launch) {
  Arena arena;
  const AttentionSetup setup(call, limits_of(launch), arena);
  return arena.workspace_size();
}

void run(const AttentionCall& call, const Launch& launch) {
  if (call.out.shape[0] * call.out.shape[1] == 0) return;
  const Gpu gpu(launch);
  Arena arena(launch.workspace);
  AttentionSetup setup(call, gpu.limits(), arena);
  Attention& a = setup.attention;
  a.error_word = gpu.error_word();
  run_plan(gpu, a);
  setup.attend(gpu);
  if (a.partial_rows > 0) run_merge(gpu, a);
}

}  // namespace

AttentionSetup::AttentionSetup(const AttentionCall& call, const DeviceLimits& limits, Arena& arena)
    : set(call, call.segments[0]),
      attention(attention_of(call, set)),
      choice(decide_tile(choose(call, set, attention, limits))),
      key_parts(cache_of_parts(set.keys)),
      value_parts(set.values ? cache_of_parts(*set.values) : key_parts) {
  Attention& a = attention;
  a.tile_rows = kGeneralRows;
  a.tile_keys = kGeneralKeys;
  a.stages = 1;
  a.workers = limits.multiprocessors * kGeneralResident;
  a.longest_split = static_cast<int>(kMaxCount);
  if (choice) {
    const AttentionTile& tile = kAttentionTiles[choice->tile];
    a.tile_rows = tile.rows();
    a.tile_keys = tile.keys;
    a.stages = choice->stages;
    a.workers = limits.multiprocessors * choice->resident;
    if (tile.hopper) a.longest_split = longest_hopper_split(a.out.dtype);
    // A sample's tile is the real call's, and may not be the one that `choose` has laid out.
    if (is_replaying() && tile.stored == Stored::kParts)
      a.parts = parts_for(set, a.q[1].dtype, tile).value_or(TileParts{});
  }
  // So even a short sample is merged.
  if (is_replaying()) a.longest_split = sample_split(a.tile_keys);

  a.partial_rows = room_for_partials(a);
  a.partial_pitch = static_cast<int>(round_up(a.value_width, 8));
  a.merging_lanes = merging_lanes(a, std::min(Index{a.tokens} * a.heads, a.partial_rows),
                                  Index{kLightResident<kWarp>} * limits.multiprocessors);
  a.header = arena.take<PlanHeader>(1);
  a.plans = arena.take<SequencePlan>(a.sequences);
  a.partial_outs = arena.take<float>(a.partial_rows * a.partial_pitch);
  a.partial_totals = arena.take<RowTotals>(a.partial_rows);
}

void AttentionSetup::attend(const Gpu& gpu) const {
  const Attention& a = attention;
  // Each task has a row of its own, in the result or among the partial rows.
  const Index blocks = std::min<Index>(a.workers, Index{a.tokens} * a.heads + a.partial_rows);
  if (!choice) return run_general(gpu, a, blocks, key_parts, value_parts);
  constexpr std::array kByFamily{run_latent_tile, run_head_tile, run_coded_tile, run_hopper_tile};
  const auto family = static_cast<std::size_t>(family_of(kAttentionTiles.at(choice->tile)));
  kByFamily.at(family)(gpu, choice->tile, a, blocks);
}

constinit const Kernel<AttentionCall> kAttention{run, scratch_size};

}  // namespace latenta::cuda
