// Brings the queries and keys of a task to the tensor cores. Widths below the tile's are filled
// with zeros, as are keys past the task's end, so padding is never read.
#pragma once

#include "cuda/attention/attention_tasks.cuh"
#include "cuda/load/tile_parts.cuh"

namespace latenta::cuda {

/// kAttentionTiles[kTile], as constants that device code can use.
template <int kTile>
struct AttentionShape {
  static constexpr bool kLatent = kAttentionTiles[kTile].latent;
  static constexpr int kDepth = kAttentionTiles[kTile].depth;
  static constexpr int kWidth = kAttentionTiles[kTile].width;
  static constexpr int kColumnWarps = kAttentionTiles[kTile].column_warps;
  static constexpr int kKeys = kAttentionTiles[kTile].keys;
  static constexpr int kThreads = kAttentionTiles[kTile].threads();
  static constexpr int kResident = kAttentionTiles[kTile].resident;
  static constexpr int kParked = kAttentionTiles[kTile].parked;
  static constexpr bool kScaled = kAttentionTiles[kTile].stored == Stored::kScaled;
  static constexpr bool kOfParts = kAttentionTiles[kTile].stored == Stored::kParts;
  static_assert(kLatent || (!kOfParts && (!kScaled || kDepth == kWidth)));

  // Shared memory holds the task, the exchange of scores, the parked queries and the stages.
  static constexpr int kFirstParked = kTaskBytes + kAttentionTiles[kTile].exchange_bytes();
  static constexpr int kFirstStage = kFirstParked + kAttentionTiles[kTile].parked_bytes();
  static constexpr int kStageBytes = kAttentionTiles[kTile].stage_bytes();
  using KeyTile = SharedTile<kDepth>;
  using ValueTile = SharedTile<kLatent ? kDepth : kWidth>;
  static constexpr int kValuesInStage = kLatent ? 0 : kKeys * KeyTile::kPitch;
  // Scales are [block][key].
  static constexpr int kScaleBlocks = kWidth / kScaleBlock;
  LATENTA_DEVICE static int key_scales(int stage) {
    return stage + kValuesInStage + kKeys * ValueTile::kPitch;
  }
  LATENTA_DEVICE static int value_scales(int stage) {
    return key_scales(stage) + (kLatent ? 0 : 4 * kKeys * kScaleBlocks);
  }

  // Of 16 x 16 values, a warp has so many along the keys, the depth and the width. Column warps
  // take turns along the last two.
  static constexpr int kKeySteps = kKeys / 16;
  static constexpr int kDepthSteps = kDepth / 16 / kColumnWarps;
  static constexpr int kWidthSteps = kWidth / 16 / kColumnWarps;
  /// Along the width, under one scale
  static constexpr int kBlockSteps = kScaled ? kScaleBlock / 16 / kColumnWarps : kWidthSteps;

  LATENTA_DEVICE static int column_warp() { return warp_id() % kColumnWarps; }
  /// Returns one of the column warps that have this warp's rows.
  LATENTA_DEVICE static int warp_beside(int other) { return warp_id() - column_warp() + other; }
  LATENTA_DEVICE static int first_row() { return warp_id() / kColumnWarps * 16; }

  /// A lane holds two of its warp's rows, and in each step two pairs of columns of either.
  LATENTA_DEVICE static int row(int lower) { return first_row() + 8 * lower + lane_id() / 4; }
  LATENTA_DEVICE static int own_column() { return column_warp() * 16 + lane_id() % 4 * 2; }

  /// Counted from `own_column`, so that offsets are constants.
  LATENTA_DEVICE static constexpr int column(int step, int right) {
    return step * kColumnWarps * 16 + 8 * right;
  }

  /// Where the second part of a key or query starts in the tile.
  LATENTA_DEVICE static int seam(const Attention& a) { return kLatent ? kWidth : a.key_widths[0]; }
};

/// With kCoded, the first part of each query is int8.
template <DType kType, typename Shape, bool kCoded>
LATENTA_DEVICE void read_queries(const Attention& a, const Task& task,
                                 Fragment (&queries)[Shape::kDepthSteps]) {
  const int own = Shape::own_column();
  const int seam = Shape::seam(a) - own;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const bool exists = Shape::row(lower) < task.rows;
    const TaskRow row(a, task, exists ? Shape::row(lower) : 0);
    const std::byte* first = row.query(0) + Index{kCoded ? 1 : 2} * own;
    const std::byte* second = row.query(1) - Index{2} * seam;
    const int first_end = exists ? a.key_widths[0] - own : 0;
    const int second_end = exists ? seam + a.key_widths[1] : 0;
#pragma unroll
    for (int i = 0; i < 2 * Shape::kDepthSteps; ++i) {
      const int column = Shape::column(i / 2, i % 2);
      const bool in_first = Shape::kLatent ? column < Shape::kWidth : kCoded || column < first_end;
      std::uint32_t& pair = queries[i / 2].pairs[i % 2 * 2 + lower];
      if (kCoded && in_first) {
        const std::uint32_t codes =
            column < first_end ? *reinterpret_cast<const std::uint16_t*>(first + column) : 0;
        pair = CodeRun<kType, DType::kInt8>(Words{{codes}}).eight(false).at[0];
      } else {
        const auto* stored =
            reinterpret_cast<const std::uint32_t*>((in_first ? first : second) + Index{2} * column);
        pair = column < (in_first ? first_end : second_end) ? *stored : 0;
      }
    }
  }
}

/// Queries go straight from global memory to the fragments that a lane holds.
template <DType kType, typename Shape>
LATENTA_DEVICE void load_queries(const Attention& a, const Task& task,
                                 Fragment (&queries)[Shape::kDepthSteps]) {
  if (a.q_scale.present) {
    read_queries<kType, Shape, true>(a, task, queries);
  } else {
    read_queries<kType, Shape, false>(a, task, queries);
  }
#pragma unroll
  for (Fragment& fragment : queries) {
#pragma unroll
    for (std::uint32_t& pair : fragment.pairs) {
      const Floats<2> values = widen_pair<kType>(pair);
      pair = round_pair<kType>(values.at[0] * a.scale.query, values.at[1] * a.scale.query);
    }
  }
}

/// Copies a task's tiles of keys in turn. Pages of a latent cache are looked up one tile ahead of
/// their copies; the other tiles have no registers for that.
template <typename Shape>
class KeyLoader {
 public:
  /// Its first tile begins with the key `first`.
  LATENTA_DEVICE KeyLoader(const Attention& a, const Task& task, int first) : a_(a), task_(task) {
    look_up(first);
  }

  /// Starts the copies of the tile from `first` on as one group, which is empty past the end.
  LATENTA_DEVICE void start(int first, int stage) {
    if (first < task_.end_key) {
#pragma unroll
      for (int i = 0; i < Rows::kCount; ++i)
        copy_row(stage, Rows::row(i), first + Rows::row(i), pages_[i]);
      look_up(first + Shape::kKeys);
    }
    commit_copies();
  }

  /// Once this thread's copies to `stage` have landed, makes 16-bit values of them, exactly.
  template <DType kType>
  LATENTA_DEVICE void widen(int stage) const {
    if constexpr (Shape::kScaled) {
      widen_codes<kType>(a_.k[0].dtype, stage);
      if constexpr (!Shape::kLatent) widen_codes<kType>(a_.v.dtype, stage + Shape::kValuesInStage);
    } else if constexpr (Shape::kOfParts) {
#pragma unroll 1
      for (int i = 0; i < Rows::kCount; ++i)
        Parts::template widen_row<kType>(a_.parts, stage, Rows::row(i));
    }
  }

 private:
  using Rows = RowsOfThread<Shape::kKeys, Shape::kThreads>;
  using KeyTile = Shape::KeyTile;
  using Parts = PartLoader<KeyTile>;

  /// One branch for a whole tile leads to code that knows its storage.
  template <DType kType>
  LATENTA_DEVICE static void widen_codes(DType storage, int tile) {
    if (storage == DType::kInt8) {
#pragma unroll
      for (int i = 0; i < Rows::kCount; ++i)
        KeyTile::template widen_codes<kType, DType::kInt8, Shape::kWidth>(tile, Rows::row(i));
    } else {
#pragma unroll
      for (int i = 0; i < Rows::kCount; ++i)
        KeyTile::template widen_codes<kType, DType::kFloat8E4M3, Shape::kWidth>(tile, Rows::row(i));
    }
  }

  LATENTA_DEVICE void look_up(int first) {
    if constexpr (Shape::kLatent) {
#pragma unroll
      for (int i = 0; i < Rows::kCount; ++i) {
        const int key = first + Rows::row(i);
        pages_[i] = key < task_.end_key ? Page(a_.places, task_.sequence, key) : Page();
      }
    }
  }

  /// Each of a row's first lanes takes the scale of one block.
  LATENTA_DEVICE static int own_block() { return lane_id() % kRowLanes; }
  LATENTA_DEVICE static bool has_scale() {
    return Shape::kScaled && own_block() < Shape::kScaleBlocks;
  }
  LATENTA_DEVICE static int own_scale(int scales, int row) {
    return scales + 4 * (own_block() * Shape::kKeys + row);
  }

  LATENTA_DEVICE void fill_row_with_nan(int stage, int row) const {
    if constexpr (Shape::kOfParts) return Parts::fill_row_with_nan(a_.parts, stage, row);
    KeyTile::fill_row_with_nan(stage, row);
    if (!Shape::kLatent) Shape::ValueTile::fill_row_with_nan(stage + Shape::kValuesInStage, row);
    if (has_scale()) *shared_at<float>(own_scale(Shape::key_scales(stage), row)) = kNaN;
    if (has_scale()) *shared_at<float>(own_scale(Shape::value_scales(stage), row)) = kNaN;
  }

  LATENTA_DEVICE void copy_row(int stage, int row, int key, Page page) const {
    const bool real = key < task_.end_key && !(Shape::kLatent && page.is_none(a_.places));
    const bool paged = Shape::kLatent || a_.places.block_table.present;
    if (!Shape::kLatent && paged && real) page = Page(a_.places, task_.sequence, key);
    if (paged && real && !page.exists(a_.places)) {
      Page::report_missing(a_);
      return fill_row_with_nan(stage, row);
    }
    const std::array<unsigned, 2> place =
        paged ? page.place(a_.places, key)
              : std::array{static_cast<unsigned>(task_.sequence),
                           static_cast<unsigned>(task_.key_origin + key)};
    if constexpr (Shape::kOfParts) {
      Parts::copy_row(a_.parts, stage, row, place, real);
    } else {
      copy_views(stage, row, place, real);
    }
  }

  LATENTA_DEVICE void copy_views(int stage, int row, std::array<unsigned, 2> place,
                                 bool real) const {
    const auto address = [&](const Strided& tensor) {
      return tensor.at(place[0], place[1], Shape::kLatent ? 0 : task_.kv_head);
    };
    const auto run = [&](const Strided& tensor, int column, int width, Index gap) {
      return Run(address(tensor), column / kChunkValues, real ? width / kChunkValues : 0, gap);
    };
    const Run second = run(a_.k[1], Shape::seam(a_), a_.key_widths[1], a_.key_gap);
    const int values = stage + Shape::kValuesInStage;
    if constexpr (Shape::kScaled) {
      const auto copy_scale = [&](int scales, const GroupScales& from, int width) {
        const int channel = own_block() * kScaleBlock;
        if (has_scale())
          copy_word_async(own_scale(scales, row),
                          address(from.rows) + (own_block() * from.per_block >> 16) * from.step,
                          channel < width);
      };
      const int width = real ? a_.key_widths[0] : 0;
      KeyTile::template copy_bytes<Shape::kWidth>(stage, row, address(a_.k[0]), width, a_.key_gap);
      copy_scale(Shape::key_scales(stage), a_.k_scale, width);
      if constexpr (Shape::kLatent) {
        KeyTile::template copy_row<Shape::kWidth>(stage, row, [&](int /*at*/) { return second; });
      } else {
        const int value_width = real ? a_.value_width : 0;
        KeyTile::template copy_bytes<Shape::kWidth>(values, row, address(a_.v), value_width,
                                                    a_.value_gap);
        copy_scale(Shape::value_scales(stage), a_.v_scale, value_width);
      }
    } else {
      const Run first = run(a_.k[0], 0, a_.key_widths[0], a_.key_gap);
      KeyTile::copy_row(stage, row, [&](int chunk) {
        return (Shape::kLatent ? chunk < Shape::kWidth / kChunkValues : chunk < first.end) ? first
                                                                                           : second;
      });
      if constexpr (!Shape::kLatent)
        Shape::ValueTile::copy_row(values, row, run(a_.v, 0, a_.value_width, a_.value_gap));
    }
  }

  const Attention& a_;
  const Task& task_;
  Page pages_[Rows::kCount];
};

}  // namespace latenta::cuda
