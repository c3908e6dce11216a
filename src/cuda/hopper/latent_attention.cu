// MLA on Hopper's `wgmma`. Two warpgroups have the same 64 rows, and each takes half of the
// channels. While tensor cores multiply one tile's values, the warps compute the next one's
// softmax.
#include "cuda/attention/warp_rows.cuh"
#include "cuda/hopper/box_loader.cuh"

namespace latenta::cuda {
namespace {

/// It has the members of AttentionShape that KeyLoader and WarpRows use.
template <Stored kStored>
struct HopperShape {
  static constexpr bool kLatent = true;
  static constexpr bool kScaled = kStored == Stored::kScaled;
  static constexpr bool kOfParts = kStored == Stored::kParts;
  static constexpr int kRows = 64;
  static constexpr int kDepth = 576;
  static constexpr int kWidth = 512;
  static constexpr int kKeys = 32;
  static constexpr int kThreads = 256;
  static constexpr int kColumnWarps = 2;
  static constexpr int kKeySteps = kKeys / 16;
  static constexpr int kWidthSteps = kWidth / 16 / kColumnWarps;
  static constexpr int kRopeSteps = (kDepth - kWidth) / 16 / kColumnWarps;
  static constexpr int kBlockSteps = kScaleBlock / 16;
  static constexpr int kScaleBlocks = kWidth / kScaleBlock;

  using QueryTile = SharedTile<kWidth, true>;
  using KeyTile = SharedTile<kDepth, true>;
  using ValueTile = KeyTile;

  // Shared memory holds the task, the exchange of scores, the scales, the queries and four stages:
  // one each for the values, the scores, the widening and the copies.
  static constexpr int kStages = 4;
  static constexpr int kScaleBytes = 4 * kKeys * kScaleBlocks;
  static constexpr int kFirstScale = kTaskBytes + 4 * kRows * kKeys * kColumnWarps;
  static constexpr int kFirstQuery = round_up(kFirstScale + kStages * kScaleBytes, kAtomBytes);
  static constexpr int kFirstStage = kFirstQuery + kRows * QueryTile::kPitch;
  static constexpr int kStageBytes = kKeys * KeyTile::kPitch;
  static constexpr int kValuesInStage = 0;
  static_assert(kFirstStage + kStages * kStageBytes == kHopperSharedBytes);

  LATENTA_DEVICE static int after(int stage) {
    return stage + kStageBytes == kHopperSharedBytes ? kFirstStage : stage + kStageBytes;
  }
  LATENTA_DEVICE static int number_of(int stage) { return (stage - kFirstStage) / kStageBytes; }
  LATENTA_DEVICE static int key_scales(int stage) {
    return kFirstScale + number_of(stage) * kScaleBytes;
  }
  LATENTA_DEVICE static int value_scales(int stage) { return key_scales(stage); }

  LATENTA_DEVICE static int column_warp() { return warp_id() / 4; }
  LATENTA_DEVICE static int warp_beside(int other) { return warp_id() % 4 + 4 * other; }
  LATENTA_DEVICE static int first_row() { return warp_id() % 4 * 16; }
  LATENTA_DEVICE static int row(int lower) { return first_row() + 8 * lower + lane_id() / 4; }
  LATENTA_DEVICE static int own_column() {
    return column_warp() * 16 * kWidthSteps + lane_id() % 4 * 2;
  }
  LATENTA_DEVICE static constexpr int column(int step, int right) { return 16 * step + 8 * right; }
  LATENTA_DEVICE static int seam(const Attention& /*a*/) { return kWidth; }
};

template <DType kType, typename Shape, int kTerms>
class WarpgroupAttention {
 public:
  LATENTA_DEVICE WarpgroupAttention(const Attention& a, const Task& task)
      : rows_(a, task), half_(shuffle(Shape::column_warp(), 0)) {
    const std::uint32_t factor = round_pair<kType>(a.scale.query, a.scale.query);
    park_queries(a, task, factor);
    hold_queries(a, task, 0, 16 * Shape::kWidthSteps * half_, factor, held_);
    hold_queries(a, task, 1, 16 * Shape::kRopeSteps * half_, factor, rope_);
  }

  /// Starts the scores of one tile, and then the values of the tile `before` it.
  LATENTA_DEVICE void start(int stage, int before) {
    pin_operands();
    fence_products();
    start_all_scores(stage);
    commit_products();
    start_all_values(before);
    commit_products();
  }

  /// Makes those scores weights. The whole block must call it.
  LATENTA_DEVICE void weigh(int first, int stage) {
    wait_for_products<1>();
#pragma unroll
    for (Products& sums : scores_) pin(sums);
    Products products;
    join_scores(stage, products);
    Rows::offer(products);
    sync_block();
    Rows::gather(products);
    float keep[2];
    rows_.weigh(first, products, keep);

    wait_for_products<0>();
    pin_operands();
    // After its first tiles, a row's largest score seldom rises.
    if (count_lanes(keep[0] != 1 || keep[1] != 1) > 0) {
#pragma unroll
      for (int i = 0; i < 8 * Shape::kWidthSteps; ++i)
        outs_[i / 8][i / 4 % 2][i % 4] *= keep[i % 4 / 2];
    }
    split_weights(stage, products);
  }

  /// Adds the values of the last tile.
  LATENTA_DEVICE void drain(int last) {
    pin_operands();
    fence_products();
    start_all_values(last);
    commit_products();
    wait_for_products<0>();
    pin(outs_);
  }

  LATENTA_DEVICE void finish() const { rows_.finish(outs_); }

 private:
  using Rows = WarpRows<kType, Shape>;
  using Products = Rows::Products;

  /// A warpgroup has this many blocks of kScaleBlock channels.
  static constexpr int kBlocks = Shape::kWidthSteps / Shape::kBlockSteps;

  /// Queries that stay in registers spare the bandwidth of shared memory, which bounds the scores.
  static constexpr int kHeld = Shape::kScaled ? 0 : 8;

  LATENTA_DEVICE static void park_queries(const Attention& a, const Task& task,
                                          std::uint32_t factor) {
    using Own = RowsOfThread<Shape::kRows, Shape::kThreads>;
#pragma unroll 1
    for (int i = 0; i < Own::kCount; ++i) {
      const int row = Own::row(i);
      const int chunks = row < task.rows ? a.key_widths[0] / kChunkValues : 0;
      const auto* stored =
          reinterpret_cast<const Words*>(TaskRow(a, task, lesser(row, task.rows - 1)).query(0));
#pragma unroll
      for (int skipped = 0; skipped < Shape::QueryTile::kChunks; skipped += kRowLanes) {
        const int chunk = skipped + lane_id() % kRowLanes;
        Words words = chunk < chunks ? stored[chunk] : Words{};
#pragma unroll
        for (std::uint32_t& pair : words.at) pair = multiply_pairs<kType>(pair, factor);
        *shared_at<Words>(Shape::kFirstQuery + Shape::QueryTile::offset(row, chunk)) = words;
      }
    }
  }

  /// Reads the channels from `first` on of one part of the queries.
  template <int kSteps>
  LATENTA_DEVICE static void hold_queries(const Attention& a, const Task& task, int part, int first,
                                          std::uint32_t factor, Fragment (&queries)[kSteps]) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = Shape::row(lower);
      const int width = row < task.rows ? a.key_widths[part] : 0;
      const auto* stored = reinterpret_cast<const std::uint32_t*>(
          TaskRow(a, task, lesser(row, task.rows - 1)).query(part));
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int channel = first + 8 * i + lane_id() % 4 * 2;
        queries[i / 2].pairs[i % 2 * 2 + lower] =
            multiply_pairs<kType>(channel < width ? stored[channel / 2] : 0, factor);
      }
    }
  }

  LATENTA_DEVICE void pin_operands() {
    pin(outs_);
#pragma unroll
    for (int i = 0; i < kWeightings * Shape::kKeySteps * kTerms; ++i)
      pin(terms_[i / kTerms / Shape::kKeySteps][i / kTerms % Shape::kKeySteps][i % kTerms]);
  }

  /// Returns the shared address of the warpgroup's first channel, in the tile at `offset`.
  [[nodiscard]] LATENTA_DEVICE std::uint32_t own_half(int offset) const {
    return shared_address(offset) + half_ * offset_in_atoms(0, 0, 2 * Shape::kWidthSteps);
  }

  /// Scaled keys have sums for each block, and then for the rope.
  LATENTA_DEVICE void start_all_scores(int stage) {
    const auto queries =
        Descriptor::along_rows(own_half(Shape::kFirstQuery), Shape::QueryTile::kPitch);
    const auto keys = Descriptor::along_rows(own_half(stage), Shape::KeyTile::kPitch);
#pragma unroll
    for (int step = 0; step < Shape::kWidthSteps; ++step) {
      Products& sums = scores_[Shape::kScaled ? step / Shape::kBlockSteps : 0];
      const bool adds = (Shape::kScaled ? step % Shape::kBlockSteps : step) > 0;
      if (step < kHeld) {
        start_scores<kType>(sums, held_[step], keys.at(0, 16 * step), adds);
      } else {
        start_scores<kType>(sums, queries.at(0, 16 * step), keys.at(0, 16 * step), adds);
      }
    }
    const auto rope = Descriptor::along_rows(
        shared_address(stage) + half_ * offset_in_atoms(0, 0, 2 * Shape::kRopeSteps),
        Shape::KeyTile::kPitch);
#pragma unroll
    for (int step = 0; step < Shape::kRopeSteps; ++step) {
      start_scores<kType>(scores_[kScores - 1], rope_[step], rope.at(0, Shape::kWidth + 16 * step),
                          !Shape::kScaled || step > 0);
    }
  }

  LATENTA_DEVICE void start_all_values(int stage) {
    const auto values = Descriptor::down_columns(own_half(stage), Shape::KeyTile::kPitch);
#pragma unroll
    for (int i = 0; i < Shape::kKeySteps * kTerms; ++i) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        start_values<kType>(outs_, block * Shape::kBlockSteps,
                            terms_[block % kWeightings][i / kTerms][i % kTerms],
                            values.at(i / kTerms * 16, block * kScaleBlock));
      }
    }
  }

  LATENTA_DEVICE void load_scales(int stage, int block, Rows::Scales& scales) const {
    Rows::load_scales(Shape::key_scales(stage), (kBlocks * half_ + block) * Shape::kBlockSteps,
                      scales);
  }

  LATENTA_DEVICE void join_scores(int stage, Products& products) const {
#pragma unroll
    for (int i = 0; i < 8 * Shape::kKeySteps; ++i)
      products[i / 8][i / 4 % 2][i % 4] = scores_[kScores - 1][i / 8][i / 4 % 2][i % 4];
#pragma unroll
    for (int block = 0; block < kScores - 1; ++block) {
      typename Rows::Scales scales;
      load_scales(stage, block, scales);
      Rows::add_scaled(scores_[block], scales, products);
    }
  }

  LATENTA_DEVICE void split_weights(int stage, const Products& weights) {
    if constexpr (Shape::kScaled) {
      static_assert(kType == DType::kBFloat16, "float16 lacks the range for a scale");
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        typename Rows::Scales scales;
        Products scaled;
        load_scales(stage, block, scales);
        Rows::scale(weights, scales, scaled);
        Rows::split(scaled, terms_[block]);
      }
    } else {
      Rows::split(weights, terms_[0]);
    }
  }

  static constexpr int kScores = Shape::kScaled ? kBlocks + 1 : 1;
  static constexpr int kWeightings = Shape::kScaled ? kBlocks : 1;

  Rows rows_;
  int half_;  ///< A shuffle tells the assembler that it is the same in all lanes.
  Fragment held_[kHeld > 0 ? kHeld : 1];
  Fragment rope_[Shape::kRopeSteps];
  Products scores_[kScores] = {};
  Fragment terms_[kWeightings][Shape::kKeySteps][kTerms] = {};  ///< Zeros before the first tile
  Rows::Outs outs_ = {};
};

template <DType kType, typename Shape, int kTerms, typename Loader>
LATENTA_DEVICE void attend_task(const Attention& a, const Task& task, Loader loader) {
  int stage = Shape::kFirstStage;
  loader.start(task.first_key, stage);
  loader.start(task.first_key + Shape::kKeys, Shape::after(stage));
  WarpgroupAttention<kType, Shape, kTerms> warpgroup(a, task);
  if (task.first_key == task.end_key) return warpgroup.finish();
  wait_for_copies<1>();
  loader.template widen<kType>(stage);

  int before = stage;
  for (int first = task.first_key; first < task.end_key; first += Shape::kKeys) {
    publish_to_tensor_cores();
    // This tile is ready for all threads, and all are done with the second before it.
    sync_block();
    if constexpr (std::is_same_v<Loader, BoxLoader<Shape>>) loader.await(first, stage);
    warpgroup.start(stage, before);
    const int next = Shape::after(stage);
    loader.start(first + 2 * Shape::kKeys, Shape::after(next));
    wait_for_copies<1>();
    if (first + Shape::kKeys < task.end_key) loader.template widen<kType>(next);
    warpgroup.weigh(first, stage);
    before = stage;
    stage = next;
  }
  warpgroup.drain(before);
  warpgroup.finish();
}

template <DType kType, Stored kStored, int kTerms>
__global__ void __launch_bounds__(HopperShape<kStored>::kThreads, 1)
    wgmma_attention_kernel(const __grid_constant__ Attention a) {
  using Shape = HopperShape<kStored>;
  for_each_task(a, [&](const Task& task) {
    attend_task<kType, Shape, kTerms>(a, task, KeyLoader<Shape>(a, task, task.first_key));
  });
}

using Plain = HopperShape<Stored::kValues>;

template <DType kType, int kTerms>
__global__ void __launch_bounds__(Plain::kThreads, 1)
    tma_attention_kernel(const __grid_constant__ MappedAttention call) {
  BoxLoader<Plain>::create();
  unsigned phases = 0;
  for_each_task(call.attention, [&](const Task& task) {
    attend_task<kType, Plain, kTerms>(call.attention, task, BoxLoader<Plain>(call, task, phases));
  });
}

template <DType kType>
void launch_with_tma(const Gpu& gpu, const Attention& a, Index blocks) {
  const auto map_of = [&](int part) {
    const auto count = [](Index n) { return static_cast<std::uint64_t>(n); };
    const Strided& rows = a.k[part];
    const std::optional<TensorMap> map =
        tensor_map_of({rows.data, count(a.places.entries), count(a.places.page_size),
                       count(a.key_widths[part]), count(rows.strides[0]), count(rows.strides[1])});
    require(gpu.op(), "making a tensor map", map ? cudaSuccess : cudaErrorUnknown);
    return map.value_or(TensorMap{});
  };
  gpu.run(a.round_probabilities ? tma_attention_kernel<kType, 1> : tma_attention_kernel<kType, 2>,
          {blocks, Plain::kThreads, kHopperSharedBytes}, MappedAttention{map_of(0), map_of(1), a});
}

template <DType kType, Stored kStored>
void launch(const Gpu& gpu, const Attention& a, Index blocks) {
  gpu.run(a.round_probabilities ? wgmma_attention_kernel<kType, kStored, 1>
                                : wgmma_attention_kernel<kType, kStored, 2>,
          {blocks, HopperShape<kStored>::kThreads, kHopperSharedBytes}, a);
}

}  // namespace

void run_hopper_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks) {
  const Stored stored = kAttentionTiles.at(tile).stored;
  if (kAttentionTiles.at(tile).tma) {
    return (attention.q[1].dtype == DType::kBFloat16
                ? launch_with_tma<DType::kBFloat16>
                : launch_with_tma<DType::kFloat16>)(gpu, attention, blocks);
  }
  if (stored == Stored::kScaled)
    return launch<DType::kBFloat16, Stored::kScaled>(gpu, attention, blocks);
  if (stored == Stored::kParts)
    return launch<DType::kBFloat16, Stored::kParts>(gpu, attention, blocks);
  if (attention.q[1].dtype == DType::kBFloat16)
    return launch<DType::kBFloat16, Stored::kValues>(gpu, attention, blocks);
  launch<DType::kFloat16, Stored::kValues>(gpu, attention, blocks);
}

}  // namespace latenta::cuda
