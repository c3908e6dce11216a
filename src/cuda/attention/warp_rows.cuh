// What a warp does with its 16 rows between the two products: masks, the softmax and the result.
// `mma` and `wgmma` leave their sums in the same lanes, so the kernels of both use this.
#pragma once

#include "cuda/attention/attention_loader.cuh"

namespace latenta::cuda {

template <DType kType, typename Shape>
class WarpRows {
 public:
  /// [16 keys][left or right 8][upper pair, lower pair], as tensor cores leave their sums.
  using Products = float[Shape::kKeySteps][2][4];
  using Outs = float[Shape::kWidthSteps][2][4];

  LATENTA_DEVICE WarpRows(const Attention& a, const Task& task) : a_(a), task_(task) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      end_keys_[lower] = TaskRow(a, task, lesser(Shape::row(lower), task.rows - 1)).end_key();
    }
  }

  /// Says whether any of the warp's rows sees a key from `first` on.
  [[nodiscard]] LATENTA_DEVICE bool sees_any(int first) const {
    return count_lanes(Shape::first_row() < task_.rows &&
                       first < greater(end_keys_[0], end_keys_[1])) > 0;
  }

  /// Of one block of channels, for this lane's keys: [8 keys][first or second].
  using Scales = Floats<2>[2 * Shape::kKeySteps];

  LATENTA_DEVICE static void load_scales(int first, int step, Scales& scales) {
    const int key = step / Shape::kBlockSteps * Shape::kKeys + lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * Shape::kKeySteps; ++i)
      scales[i] = *shared_at<Floats<2>>(first + 4 * (key + 8 * i));
  }

  /// sums += products * scales
  LATENTA_DEVICE static void add_scaled(const Products& products, const Scales& scales,
                                        Products& sums) {
#pragma unroll
    for (int i = 0; i < 8 * Shape::kKeySteps; ++i) {
      float& sum = sums[i / 8][i / 4 % 2][i % 4];
      sum = fmaf(products[i / 8][i / 4 % 2][i % 4], scales[i / 4].at[i % 2], sum);
    }
  }

  LATENTA_DEVICE static void scale(const Products& weights, const Scales& scales,
                                   Products& scaled) {
#pragma unroll
    for (int i = 0; i < 8 * Shape::kKeySteps; ++i)
      scaled[i / 8][i / 4 % 2][i % 4] = weights[i / 8][i / 4 % 2][i % 4] * scales[i / 4].at[i % 2];
  }

  /// Few calls have int8 queries, so no register keeps their scales.
  LATENTA_DEVICE void scale_by_queries(Products& products) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float factor = TaskRow(a_, task_, lesser(Shape::row(lower), task_.rows - 1)).q_scale();
#pragma unroll
      for (int i = 0; i < 4 * Shape::kKeySteps; ++i)
        products[i / 4][i / 2 % 2][2 * lower + i % 2] *= factor;
    }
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
        const Floats<4> share = exchanged(Shape::warp_beside(other), i / 2, i % 2);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] = other == 0 ? share.at[j] : sums[j] + share.at[j];
      }
    }
  }

  /// Turns products into weights, and gives each row's factor for its earlier output.
  /// The tile's keys start at `first`.
  LATENTA_DEVICE void weigh(int first, Products& products, float (&keep)[2]) {
    if (a_.early_scale != 0) adjust(first, products);
    if (lesser(end_keys_[0], end_keys_[1]) < first + Shape::kKeys) mask(first, products);
    if (first < task_.last_window) mask_old(first, products);
    if (a_.hide.present) mask_hidden(first, products);
    if constexpr (Shape::kLatent) {
      if (a_.places.sparse) mask_absent(first, products);
    }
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

  /// Writes each weight as a sum of kTerms 16-bit numbers. With two, values that cancel keep their
  /// accuracy.
  template <int kTerms>
  LATENTA_DEVICE static void split(const Products& weights,
                                   Fragment (&terms)[Shape::kKeySteps][kTerms]) {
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
  }

  LATENTA_DEVICE void finish(const Outs& outs) const {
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
          const Floats<2> pair{{normalised(outs[step][right][2 * lower], sum, inverse),
                                normalised(outs[step][right][2 * lower + 1], sum, inverse)}};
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
  /// Weights are at most 1; this moves them to the top of float16's narrow range.
  static constexpr int kBoost = kType == DType::kFloat16 ? 15 : 0;

  /// Lanes at the same place in their warps hold the same rows and keys.
  LATENTA_DEVICE static Floats<4>& exchanged(int warp, int keys, int right) {
    return shared_at<Floats<4>>(
        kTaskBytes)[((warp * Shape::kKeySteps + keys) * 2 + right) * kWarp + lane_id()];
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

  const Attention& a_;
  const Task& task_;
  OnlineSoftmax softmax_[2];
  int end_keys_[2];
};

}  // namespace latenta::cuda
