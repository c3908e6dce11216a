// Attention on tensor cores. Queries, weights and outputs live in registers; only keys and values
// pass through shared memory, two or three tiles deep.
#pragma once

#include "cuda/attention/attention_loader.cuh"

namespace latenta::cuda {

/// One warp's 16 rows of a task, and its share of their depth and width.
template <DType kType, typename Shape>
class WarpAttention {
 public:
  LATENTA_DEVICE WarpAttention(const Attention& a, const Task& task) : a_(a), task_(task) {
    load_queries<kType, Shape>(a, task, queries_);
#pragma unroll
    for (int step = 0; step < Shape::kParked; ++step) parked(step) = queries_[step];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      end_keys_[lower] = TaskRow(a, task, lesser(Shape::row(lower), task.rows - 1)).end_key();
    }
  }

  /// Takes in the tile of keys from `first` on. The whole block must call it.
  template <int kTerms>
  LATENTA_DEVICE void attend(int first, int stage) {
    const bool sees_any = count_lanes(Shape::first_row() < task_.rows &&
                                      first < greater(end_keys_[0], end_keys_[1])) > 0;
    Products products = {};
    if (sees_any) score(stage, products);
    if constexpr (Shape::kColumnWarps > 1) {
      if (sees_any) offer(products);
      sync_block();
      if (sees_any) gather(products);
    }
    if (!sees_any) return;
    if (a_.early_scale != 0) adjust(first, products);
    if (lesser(end_keys_[0], end_keys_[1]) < first + Shape::kKeys) mask(first, products);
    if (first < task_.last_window) mask_old(first, products);
    if (a_.hide.present) mask_hidden(first, products);
    if constexpr (Shape::kLatent) {
      if (a_.places.sparse) mask_absent(first, products);
    }
    float keep[2];
    weigh(products, keep);
    accumulate<kTerms>(stage + Shape::kValuesInStage, products, keep);
  }

  LATENTA_DEVICE void finish() const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float sum = sum_of_lanes<4>(softmax_[lower].sum);
      if (Shape::row(lower) >= task_.rows) continue;
      const TaskRow row(a_, task_, Shape::row(lower));
      const RowTotals totals{softmax_[lower].largest * a_.scale.rest, sum / (1 << kBoost)};
      if (Shape::own_column() == 0) row.store(totals);
      const DType dtype = row.out_dtype();
      std::byte* out = row.out() + Index{Shape::own_column()} * value_size(dtype);
      const int end = a_.value_width - Shape::own_column();
      const float inverse = 1 / (row.divisor(totals) * (1 << kBoost));
#pragma unroll
      for (int step = 0; step < Shape::kWidthSteps; ++step) {
#pragma unroll
        for (int right = 0; right < 2; ++right) {
          const int column = Shape::column(step, right);
          if (column >= end) continue;
          const Floats<2> pair{{normalised(outs_[step][right][2 * lower], sum, inverse),
                                normalised(outs_[step][right][2 * lower + 1], sum, inverse)}};
          if (dtype == DType::kFloat32) {
            reinterpret_cast<Floats<2>*>(out)[column / 2] = pair;
          } else {
            reinterpret_cast<std::uint32_t*>(out)[column / 2] =
                round_pair(dtype, pair.at[0], pair.at[1]);
          }
        }
      }
    }
  }

 private:
  /// [16 keys][left or right 8][upper pair, lower pair], as `mma` leaves its sums.
  using Products = float[Shape::kKeySteps][2][4];

  /// Weights are at most 1; this moves them to the top of float16's narrow range.
  static constexpr int kBoost = kType == DType::kFloat16 ? 15 : 0;

  /// Only this thread uses it, so it needs no barrier.
  LATENTA_DEVICE static Fragment& parked(int step) {
    return shared_at<Fragment>(Shape::kFirstParked)[step * Shape::kThreads + thread_id()];
  }

  /// Of one block of channels, for this lane's keys: [8 keys][first or second].
  using Scales = Floats<2>[2 * Shape::kKeySteps];

  LATENTA_DEVICE static void load_scales(int stage, int step, Scales& scales) {
    const int key = step / Shape::kBlockSteps * Shape::kKeys + lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * Shape::kKeySteps; ++i)
      scales[i] = *shared_at<Floats<2>>(stage + Shape::kScalesInStage + 4 * (key + 8 * i));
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
    constexpr int kScaled = Shape::kQuantised ? Shape::kWidthSteps : 0;
    score_steps<Shape::kDepthSteps - kScaled>(tile, kScaled, products);
    if constexpr (Shape::kQuantised) {
#pragma unroll
      for (int step = 0; step < kScaled; step += Shape::kBlockSteps) {
        Products block = {};
        Scales scales;
        score_steps<Shape::kBlockSteps>(tile, step, block);
        load_scales(tile, step, scales);
#pragma unroll
        for (int i = 0; i < 8 * Shape::kKeySteps; ++i) {
          float& product = products[i / 8][i / 4 % 2][i % 4];
          product = fmaf(block[i / 8][i / 4 % 2][i % 4], scales[i / 4].at[i % 2], product);
        }
      }
    }
  }

  /// Lanes at the same place in their warps hold the same rows and keys.
  LATENTA_DEVICE static Floats<4>& exchanged(int warp, int keys, int right) {
    return shared_at<Floats<4>>(
        kTaskBytes)[((warp * Shape::kKeySteps + keys) * 2 + right) * kWarp + lane_id()];
  }

  LATENTA_DEVICE static void offer(const Products& products) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kKeySteps; ++i) {
      const float (&own)[4] = products[i / 2][i % 2];
      exchanged(warp_id(), i / 2, i % 2) = {{own[0], own[1], own[2], own[3]}};
    }
  }

  /// Every column warp adds the shares in the same order, so all get the same weights.
  LATENTA_DEVICE static void gather(Products& products) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kKeySteps; ++i) {
      float (&sums)[4] = products[i / 2][i % 2];
#pragma unroll
      for (int other = 0; other < Shape::kColumnWarps; ++other) {
        const Floats<4> share = exchanged(warp_id() - Shape::column_warp() + other, i / 2, i % 2);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] = other == 0 ? share.at[j] : sums[j] + share.at[j];
      }
    }
  }

  /// Makes scores of products. An unrolled loop would need more registers than are left, and a
  /// register has no index, so each iteration takes a row's first pair and moves the others up.
  LATENTA_DEVICE void adjust(int first, Products& products) const {
    constexpr int kPairs = 2 * Shape::kKeySteps;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const TaskRow row(a_, task_, lesser(Shape::row(lower), task_.rows - 1));
#pragma unroll 1
      for (int pair = 0; pair < kPairs; ++pair) {
#pragma unroll
        for (int j = 2 * lower; j < 2 * lower + 2; ++j) {
          const int key = first + 8 * pair + lane_id() % 4 * 2 + j % 2;
          const float score = row.score(products[0][0][j], key);
#pragma unroll
          for (int i = 1; i < kPairs; ++i)
            products[(i - 1) / 2][(i - 1) % 2][j] = products[i / 2][i % 2][j];
          products[Shape::kKeySteps - 1][1][j] = score;
        }
      }
    }
  }

  LATENTA_DEVICE void mask(int first, Products& products) const {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kKeySteps; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = first + 8 * i + lane_id() % 4 * 2 + j % 2;
        if (key >= end_keys_[j / 2]) products[i / 2][i % 2][j] = -kInfinity;
      }
    }
  }

  /// Few tiles hold the start of a window, so no register keeps where that is.
  LATENTA_DEVICE void mask_old(int first, Products& products) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const TaskRow row(a_, task_, lesser(Shape::row(lower), task_.rows - 1));
      const int hidden = row.first_key() - first - lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 4 * Shape::kKeySteps; ++i) {
        if (i / 2 * 8 + i % 2 < hidden) products[i / 4][i / 2 % 2][2 * lower + i % 2] = -kInfinity;
      }
    }
  }

  LATENTA_DEVICE void mask_hidden(int first, Products& products) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int own = first + lane_id() % 4 * 2;
      const std::byte* hide =
          TaskRow(a_, task_, lesser(Shape::row(lower), task_.rows - 1)).hide() + own;
      unsigned hidden = 0;
#pragma unroll 1
      for (int i = 0; i < 4 * Shape::kKeySteps; ++i) {
        const int key = i / 2 * 8 + i % 2;
        if (own + key < task_.end_key && hide[key] != std::byte{0}) hidden |= 1U << i;
      }
#pragma unroll
      for (int i = 0; i < 4 * Shape::kKeySteps; ++i) {
        if ((hidden >> i & 1) != 0) products[i / 4][i / 2 % 2][2 * lower + i % 2] = -kInfinity;
      }
    }
  }

  /// Each lane looks at the index of one key.
  LATENTA_DEVICE void mask_absent(int first, Products& products) const {
    static_assert(Shape::kKeys == kWarp);
    const int key = first + lane_id();
    const unsigned absent =
        lanes_where(key < task_.end_key && a_.places.block_table.index(task_.sequence, key) < 0) >>
        lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 8 * Shape::kKeySteps; ++i) {
      if ((absent >> (i / 4 * 8 + i % 2) & 1) != 0) products[i / 8][i / 4 % 2][i % 4] = -kInfinity;
    }
  }

  /// Turns products into weights, and gives each row's factor for its earlier output.
  LATENTA_DEVICE void weigh(Products& products, float (&keep)[2]) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto entry = [&](int i) -> float& {
        return products[i / 4][i / 2 % 2][2 * lower + i % 2];
      };
      float largest = -kInfinity;
#pragma unroll
      for (int i = 0; i < 4 * Shape::kKeySteps; ++i) largest = fmaxf(largest, entry(i));
      keep[lower] = softmax_[lower].advance(max_of_lanes<4>(largest), a_.scale);
#pragma unroll
      for (int i = 0; i < 4 * Shape::kKeySteps; ++i)
        entry(i) = softmax_[lower].template weigh<kBoost>(entry(i), a_.scale);
    }
  }

  /// A block's scales go into the weights, but for their largest, which would take those out of
  /// float16's range.
  template <int kTerms>
  LATENTA_DEVICE void accumulate(int tile, const Products& weights, const float (&keep)[2]) {
    if constexpr (Shape::kQuantised) {
#pragma unroll
      for (int step = 0; step < Shape::kWidthSteps; step += Shape::kBlockSteps) {
        Scales scales;
        load_scales(tile, step, scales);
        float largest = std::numeric_limits<float>::min();
#pragma unroll
        for (const Floats<2>& pair : scales)
          largest = fmaxf(largest, fmaxf(fabsf(pair.at[0]), fabsf(pair.at[1])));
        largest = from_bits(bits_of(max_of_lanes<4>(largest)) & 0x7F800000);
        const float inverse = from_bits(0x7E800000 - bits_of(largest));  // Of twice that
        Products scaled;
#pragma unroll
        for (int i = 0; i < 8 * Shape::kKeySteps; ++i)
          scaled[i / 8][i / 4 % 2][i % 4] =
              weights[i / 8][i / 4 % 2][i % 4] * (scales[i / 4].at[i % 2] * inverse);
        accumulate_block<kTerms>(tile, step, scaled, keep, 2 * largest);
      }
    } else {
      accumulate_block<kTerms>(tile, 0, weights, keep, 1);
    }
  }

  /// Multiplies the values by each weight as a sum of kTerms 16-bit numbers: with two, values that
  /// cancel keep their accuracy.
  template <int kTerms>
  LATENTA_DEVICE void accumulate_block(int tile, int first_step, const Products& weights,
                                       const float (&keep)[2], float factor) {
    Fragment terms[Shape::kKeySteps][kTerms];
#pragma unroll
    for (int keys = 0; keys < Shape::kKeySteps; ++keys) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float first = weights[keys][i / 2][i % 2 * 2];
        const float second = weights[keys][i / 2][i % 2 * 2 + 1];
        terms[keys][0].pairs[i] = round_pair<kType>(first, second);
        if constexpr (kTerms == 2) {
          const Floats<2> rounded = widen_pair<kType>(terms[keys][0].pairs[i]);
          terms[keys][1].pairs[i] =
              round_pair<kType>(first - rounded.at[0], second - rounded.at[1]);
        }
      }
    }
    using Tile = Shape::ValueTile;
    const int origin = tile + Tile::down_then_across(0, 2 * Shape::column_warp());
#pragma unroll
    for (int step = first_step; step < first_step + Shape::kBlockSteps; ++step) {
      // Besides skipping columns that are not there, this branch bounds how many steps the
      // assembler starts at once; without it, their sums spill.
      if (step % 4 == 0 && step > 0 && Shape::column(step, 0) >= a_.value_width) break;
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
  const Task& task_;
  Fragment queries_[Shape::kDepthSteps];
  float outs_[Shape::kWidthSteps][2][4] = {};
  OnlineSoftmax softmax_[2];
  int end_keys_[2];
};

template <DType kType, typename Shape, int kTerms>
LATENTA_DEVICE void attend_task(const Attention& a, const Task& task) {
  const int last_stage = Shape::kFirstStage + (a.stages - 1) * Shape::kStageBytes;
  KeyLoader<Shape> loader(a, task);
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
    if constexpr (Shape::kQuantised) loader.template widen<kType>(stage);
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
    if (!AttentionShape<kTile>::kQuantised && a.round_probabilities) {
      attend_task<kType, AttentionShape<kTile>, 1>(a, task);
    } else {
      attend_task<kType, AttentionShape<kTile>, 2>(a, task);
    }
  });
}

/// Launches kAttentionTiles[tile], and builds only the tiles that are kLatent.
template <bool kLatent, int kTile = 0>
void run_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks) {
  if constexpr (kTile < std::ssize(kAttentionTiles)) {
    constexpr AttentionTile kThis = kAttentionTiles[kTile];
    if constexpr (kThis.latent == kLatent) {
      if (tile == kTile) {
        const Grid grid{blocks, kThis.threads(), kThis.shared_bytes(attention.stages)};
        if (attention.q[0].dtype == DType::kBFloat16)
          return gpu.run(mma_attention_kernel<DType::kBFloat16, kTile>, grid, attention);
        return gpu.run(mma_attention_kernel<DType::kFloat16, kTile>, grid, attention);
      }
    }
    run_tile<kLatent, kTile + 1>(gpu, tile, attention, blocks);
  }
}

}  // namespace latenta::cuda
