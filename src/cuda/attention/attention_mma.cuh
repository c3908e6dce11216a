// Attention on tensor cores. Queries, weights and outputs live in registers; only keys and values
// pass through shared memory, two or three tiles deep.
#pragma once

#include "cuda/attention/warp_rows.cuh"

namespace latenta::cuda {

/// One warp's 16 rows of a task, and its share of their depth and width.
template <DType kType, typename Shape>
class WarpAttention {
 public:
  LATENTA_DEVICE WarpAttention(const Attention& a, const Task& task) : a_(a), rows_(a, task) {
    load_queries<kType, Shape>(a, task, queries_);
#pragma unroll
    for (int step = 0; step < Shape::kParked; ++step) parked(step) = queries_[step];
  }

  /// Takes in the tile of keys from `first` on. The whole block must call it.
  template <int kTerms>
  LATENTA_DEVICE void attend(int first, int stage) {
    const bool sees_any = rows_.sees_any(first);
    Products products = {};
    if (sees_any) score(stage, products);
    if constexpr (Shape::kColumnWarps > 1) {
      if (sees_any) Rows::offer(products);
      sync_block();
      if (sees_any) Rows::gather(products);
    }
    if (!sees_any) return;
    float keep[2];
    rows_.weigh(first, products, keep);
    accumulate<kTerms>(stage, products, keep);
  }

  LATENTA_DEVICE void finish() const { rows_.finish(outs_); }

 private:
  using Rows = WarpRows<kType, Shape>;
  using Products = Rows::Products;
  using Scales = Rows::Scales;

  /// Only this thread uses it, so it needs no barrier.
  LATENTA_DEVICE static Fragment& parked(int step) {
    return shared_at<Fragment>(Shape::kFirstParked)[step * Shape::kThreads + thread_id()];
  }

  template <int kSteps>
  LATENTA_DEVICE void score_steps(int tile, int first, Products& products) const {
    using Tile = Shape::KeyTile;
    const int origin = tile + Tile::across_then_down(0, 2 * Shape::column_warp());
#pragma unroll
    for (int step = first; step < first + kSteps; ++step) {
      const Fragment query = step < Shape::kParked ? parked(step) : queries_[step];
#pragma unroll
      for (int keys = 0; keys < Shape::kKeySteps; ++keys) {
        const int offset = Tile::moved(origin, 16 * keys, 2 * Shape::kColumnWarps * step);
        mma_pair<kType>(products[keys], query, load_matrices<false>(offset));
      }
    }
  }

  LATENTA_DEVICE void score(int tile, Products& products) const {
    constexpr int kBeforeRope = Shape::kLatent ? Shape::kWidthSteps : Shape::kDepthSteps;
    if constexpr (Shape::kScaled) {
#pragma unroll
      for (int step = 0; step < kBeforeRope; step += Shape::kBlockSteps) {
        Products block = {};
        Scales scales;
        score_steps<Shape::kBlockSteps>(tile, step, block);
        Rows::load_scales(Shape::key_scales(tile), step, scales);
        Rows::add_scaled(block, scales, products);
      }
    } else {
      score_steps<kBeforeRope>(tile, 0, products);
    }
    if (a_.q_scale.present) rows_.scale_by_queries(products);
    score_steps<Shape::kDepthSteps - kBeforeRope>(tile, kBeforeRope, products);
  }

  /// Divides the scales of a tile's keys by a power of two above them all, and returns that.
  LATENTA_DEVICE static float normalise(Scales& scales) {
    float largest = std::numeric_limits<float>::min();
#pragma unroll
    for (const Floats<2>& pair : scales)
      largest = fmaxf(largest, fmaxf(fabsf(pair.at[0]), fabsf(pair.at[1])));
    largest = from_bits(bits_of(max_of_lanes<4>(largest)) & 0x7F800000);
    const float inverse = from_bits(0x7E800000 - bits_of(largest));  // Of twice that
#pragma unroll
    for (Floats<2>& pair : scales) pair = {{pair.at[0] * inverse, pair.at[1] * inverse}};
    return 2 * largest;
  }

  /// A block's scales go into the weights, which they must not take out of float16's range.
  template <int kTerms>
  LATENTA_DEVICE void accumulate(int stage, const Products& weights, const float (&keep)[2]) {
    const int tile = stage + Shape::kValuesInStage;
    if constexpr (Shape::kScaled) {
#pragma unroll
      for (int step = 0; step < Shape::kWidthSteps; step += Shape::kBlockSteps) {
        Scales scales;
        Rows::load_scales(Shape::value_scales(stage), step, scales);
        const float factor = kType == DType::kFloat16 ? normalise(scales) : 1;
        Products scaled;
        Rows::scale(weights, scales, scaled);
        accumulate_block<kTerms>(tile, step, scaled, keep, factor);
      }
    } else {
      accumulate_block<kTerms>(tile, 0, weights, keep, 1);
    }
  }

  template <int kTerms>
  LATENTA_DEVICE void accumulate_block(int tile, int first_step, const Products& weights,
                                       const float (&keep)[2], float factor) {
    Fragment terms[Shape::kKeySteps][kTerms];
    Rows::split(weights, terms);
    using Tile = Shape::ValueTile;
    const int origin = tile + Tile::down_then_across(0, 2 * Shape::column_warp());
#pragma unroll
    for (int step = first_step; step < first_step + Shape::kBlockSteps; ++step) {
      // Besides skipping columns that are not there, this branch bounds how many steps the
      // assembler starts at once; without it, their sums spill.
      if (step % (Shape::kScaled ? 2 : 4) == 0 && step > 0 &&
          Shape::column(step, 0) >= a_.value_width)
        break;
      // Tensor cores round their sums towards zero, which would add up over a long sequence.
      float sums[2][4] = {};
#pragma unroll
      for (int keys = 0; keys < Shape::kKeySteps; ++keys) {
        const Fragment values =
            load_matrices<true>(Tile::moved(origin, 16 * keys, 2 * Shape::kColumnWarps * step));
#pragma unroll
        for (const Fragment& term : terms[keys]) mma_pair<kType>(sums, term, values);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& out = outs_[step][i / 4][i % 4];
        out = fmaf(out, keep[i % 4 / 2], sums[i / 4][i % 4] * factor);
      }
    }
  }

  const Attention& a_;
  Rows rows_;
  Fragment queries_[Shape::kDepthSteps];
  Rows::Outs outs_ = {};
};

template <DType kType, typename Shape, int kTerms>
LATENTA_DEVICE void attend_task(const Attention& a, const Task& task) {
  const int last_stage = Shape::kFirstStage + (a.stages - 1) * Shape::kStageBytes;
  KeyLoader<Shape> loader(a, task, task.first_key);
  for (int i = 0; i < a.stages - 1; ++i) {
    loader.start(task.first_key + i * Shape::kKeys, Shape::kFirstStage + i * Shape::kStageBytes);
  }
  WarpAttention<kType, Shape> warp(a, task);
  int stage = Shape::kFirstStage;
  for (int first = task.first_key; first < task.end_key; first += Shape::kKeys) {
    if (a.stages == 2) {
      wait_for_copies<0>();
    } else {
      wait_for_copies<1>();
    }
    loader.template widen<kType>(stage);
    // This tile has landed for all threads, and all are done with the stage before it.
    sync_block();
    loader.start(first + (a.stages - 1) * Shape::kKeys,
                 stage == Shape::kFirstStage ? last_stage : stage - Shape::kStageBytes);
    warp.template attend<kTerms>(first, stage);
    stage = stage == last_stage ? Shape::kFirstStage : stage + Shape::kStageBytes;
  }
  warp.finish();
}

template <DType kType, int kTile>
__global__ void __launch_bounds__(AttentionShape<kTile>::kThreads, AttentionShape<kTile>::kResident)
    mma_attention_kernel(const __grid_constant__ Attention a) {
  for_each_task(a, [&](const Task& task) {
    if (a.round_probabilities) {
      attend_task<kType, AttentionShape<kTile>, 1>(a, task);
    } else {
      attend_task<kType, AttentionShape<kTile>, 2>(a, task);
    }
  });
}

/// Launches kAttentionTiles[tile], and builds only the tiles of kFamily.
template <TileFamily kFamily, int kTile = 0>
void run_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks) {
  if constexpr (kTile < std::ssize(kAttentionTiles)) {
    constexpr AttentionTile kThis = kAttentionTiles[kTile];
    if constexpr (family_of(kThis) == kFamily) {
      if (tile == kTile) {
        const Grid grid{blocks, kThis.threads(), kThis.shared_bytes(attention.stages)};
        if (attention.q[1].dtype == DType::kBFloat16)
          return gpu.run(mma_attention_kernel<DType::kBFloat16, kTile>, grid, attention);
        return gpu.run(mma_attention_kernel<DType::kFloat16, kTile>, grid, attention);
      }
    }
    run_tile<kFamily, kTile + 1>(gpu, tile, attention, blocks);
  }
}

}  // namespace latenta::cuda
