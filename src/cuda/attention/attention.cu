#include <algorithm>

#include "core/arena.hpp"
#include "cuda/attention/attention.cuh"
#include "cuda/backend.hpp"

namespace latenta::cuda {
namespace {

/// With more waves of splits than this, merging them costs more than their balance gains.
constexpr Index kSplitWaves = 4;

bool suits_tensor_cores(const AttentionCall& call) {
  if (call.of_parts != nullptr || call.gap > 0 || call.options.q_scale) return false;
  const auto aligned = [](const TensorView& view) {
    return rows_are_aligned(view, view.rank - 1, kChunk);
  };
  const Index groups = call.k_scale ? call.k_scale->shape[2] : 1;
  if (groups > 1 && call.q[0].shape[2] / groups % kScaleBlock != 0) return false;
  return call.q[0].dtype != DType::kFloat32 && std::ranges::all_of(call.q, aligned) &&
         std::ranges::all_of(call.k, aligned) && aligned(call.v) &&
         rows_are_aligned(call.out, 2, 2 * size_of(call.out.dtype));
}

std::optional<AttentionChoice> choose(const AttentionCall& call, Index group,
                                      const DeviceLimits& limits) {
  if (!suits_tensor_cores(call)) return std::nullopt;
  // Tiles sum in different orders, so an invariant row's tile must not depend on the batch.
  const Index queries = call.options.batch_invariant
                            ? 1
                            : ceil_div(call.out.shape[0], std::max<Index>(call.sequences, 1));
  return choose_attention({.latent = call.latent,
                           .key_widths = {call.q[0].shape[2], call.q[1].shape[2]},
                           .value_width = call.out.shape[2],
                           .rows = queries * group,
                           .quantised = call.k_scale.has_value()},
                          limits);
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

struct Setup {
  Setup(const AttentionCall& call, const DeviceLimits& limits, Arena& arena) {
    Attention& a = attention;
    for (int part = 0; part < 2; ++part) {
      a.q[part] = Strided(call.q[part]);
      a.k[part] = Strided(call.k[part]);
      a.key_widths[part] = static_cast<int>(call.q[part].shape[2]);
    }
    a.v = Strided(call.v);
    a.k_scale = Strided(call.k_scale);
    if (call.k_scale)
      a.scale_width = std::max(a.key_widths[0] / static_cast<int>(call.k_scale->shape[2]), 1);
    a.cu_seqlens_q = Strided(call.cu_seqlens_q);
    a.places = call.places;
    a.out = Strided(call.out);
    a.lse = Strided(call.lse);
    a.sink = Strided(call.options.sink);
    a.max_logits = Strided(call.options.max_logits);
    a.visible = Strided(call.options.visible);
    a.first_visible = Strided(call.options.first_visible);
    a.q_scale = Strided(call.options.q_scale);
    if (const std::optional<TensorView>& hide = call.options.hide) {
      a.hide = Strided(*hide);
      a.hide_queries = static_cast<int>(hide->shape[1]);
      a.hide_keys = static_cast<int>(hide->shape[2]);
    }
    a.gap = call.gap;
    a.sequences = static_cast<int>(call.sequences);
    a.tokens = static_cast<int>(call.out.shape[0]);
    a.heads = static_cast<int>(call.out.shape[1]);
    a.kv_heads = static_cast<int>(call.v.shape[2]);
    a.group = a.heads / std::max(a.kv_heads, 1);
    a.value_width = static_cast<int>(call.out.shape[2]);
    a.window = static_cast<int>(std::min(call.options.window.value_or(kMaxCount), kMaxCount));
    a.scale = split_scale(call.options.scale, call.q[1].dtype);
    a.causal = call.options.causal;
    a.round_probabilities = call.options.round_probabilities;
    a.batch_invariant = call.options.batch_invariant;

    choice = decide_tile(choose(call, a.group, limits));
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

  Attention attention{};
  std::optional<AttentionChoice> choice;
};

}  // namespace

std::size_t attention_workspace_size(const AttentionCall& call, const Launch& launch) {
  Arena arena;
  const Setup setup(call, limits_of(launch), arena);
  return arena.workspace_size();
}

void attend(const AttentionCall& call, const Launch& launch, RunTile run_tile) {
  if (call.lse.size() == 0) return;
  const Gpu gpu(launch);
  Arena arena(launch.workspace);
  Setup setup(call, gpu.limits(), arena);
  Attention& a = setup.attention;
  a.error_word = gpu.error_word();
  run_plan(gpu, a);
  // Each task has a row of its own, in the result or among the partial rows.
  const Index blocks = std::min<Index>(a.workers, call.lse.size() + a.partial_rows);
  if (setup.choice) {
    run_tile(gpu, setup.choice->tile, a, blocks);
  } else if (call.of_parts != nullptr) {
    run_general(gpu, a, blocks, *call.of_parts);
  } else {
    run_general(gpu, a, blocks);
  }
  if (a.partial_rows > 0) run_merge(gpu, a);
}

}  // namespace latenta::cuda
