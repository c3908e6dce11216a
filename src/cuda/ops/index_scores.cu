// A block takes one token and 128 of its keys. On tensor cores the keys are the rows of a product
// and the heads its columns, so each lane weighs and adds up what it already holds.
#include <algorithm>

#include "cuda/gpu.hpp"
#include "cuda/load/part_rows.cuh"
#include "cuda/load/sequences.cuh"
#include "cuda/load/shared_tile.cuh"
#include "cuda/load/slots.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kKeys = kThreads;
constexpr int kDepth = 128;
constexpr int kHeads = 64;  ///< In shared memory at a time

using Tile = SharedTile<kDepth>;
constexpr int kQueries = kKeys * Tile::kPitch;
constexpr int kSharedBytes = kQueries + kHeads * Tile::kPitch;
static_assert(kSharedBytes <= kSharedWithoutAsking);

struct Scoring {
  Strided q;
  Strided weights;
  CacheRows cache;
  Strided block_table;
  Strided seq_lens;
  Sequences sequences;
  Strided visible;
  Strided first_visible;
  Strided out;
  Index pages;
  int heads;
  int columns;
  int room;  ///< Where keys must end
  float scale;
  bool causal;
  std::int32_t* error_word;
};

struct KeyRow {
  std::byte* values = nullptr;
  std::byte* scales = nullptr;
  bool exists = false;
  int page = 0;
  int row = 0;
};

/// What a block works on.
class Stretch {
 public:
  LATENTA_DEVICE explicit Stretch(const Scoring& s)
      : token(blockIdx.x / parts_of(s.columns, kKeys)),
        first(static_cast<int>(blockIdx.x % parts_of(s.columns, kKeys)) * kKeys),
        s_(s),
        sequence_(s.sequences.of(token)) {
    for (Index i = thread_id(); blockIdx.x == 0 && i <= s.sequences.count; i += kThreads) {
      if (s.sequences.is_bad(i)) report(s.error_word, BadIndex::kIndexOffsets);
    }
    if (sequence_ < 0) return;
    const Index length = s.seq_lens.index(sequence_);
    if (length < 0 || length > s.room) {
      report(s.error_word, BadIndex::kIndexLength);
      return;
    }
    const Index later = s.causal && s.sequences.offsets.present
                            ? s.sequences.offsets.index(sequence_ + 1) - 1 - token
                            : 0;
    seen = static_cast<int>(greater<Index>(length - later, 0));
    const auto clamped = [&](Index key) {
      return static_cast<int>(lesser<Index>(greater<Index>(key, 0), seen));
    };
    if (s.visible.present) seen = clamped(s.visible.index(token));
    if (s.first_visible.present) skipped = clamped(s.first_visible.index(token));
    rest_ = -kInfinity;
  }

  [[nodiscard]] LATENTA_DEVICE bool sees(int key) const { return key >= skipped && key < seen; }

  [[nodiscard]] LATENTA_DEVICE KeyRow row_of(int key) const {
    if (!sees(key)) return {};
    const auto page_size = static_cast<int>(s_.cache.page_size);
    const Index page = s_.block_table.index(sequence_, key / page_size);
    if (page < 0 || page >= s_.pages) {
      report(s_.error_word, BadIndex::kIndexPage);
      return {};
    }
    return {s_.cache.latent.at(page, key % page_size), s_.cache.scale.at(page, key % page_size),
            true, static_cast<int>(page), key % page_size};
  }

  LATENTA_DEVICE void store(int key, const KeyRow& row, float sum) const {
    if (key < s_.columns)
      s_.out.number(token, key) = !sees(key) ? rest_ : row.exists ? sum * s_.scale : kNaN;
  }

  [[nodiscard]] LATENTA_DEVICE float weight(int head) const {
    return head < s_.heads ? load_value(s_.weights.dtype, s_.weights.at(token), head) : 0;
  }

  Index token;
  int first;
  int seen = 0;
  int skipped = 0;

 private:
  const Scoring& s_;
  Index sequence_;
  float rest_ = kNaN;  ///< The score of a key that is not seen
};

/// NaN stays NaN.
LATENTA_DEVICE float relu(float value) { return value < 0 ? 0 : value; }

/// The general kernel's parameter, for the formats of the fast readers.
struct PlainKeys : Scoring {
  [[nodiscard]] LATENTA_DEVICE float channel(const KeyRow& row, int i) const {
    const DType stored = cache.latent.dtype;
    const std::byte* code = row.values + across_strips(i * size_of(stored), cache.gap);
    if (!cache.scale.present) return load_value(stored, code, 0);
    return load_byte(stored, code) * cache.scale_in(row.scales, i / (cache.width / cache.groups));
  }
};

/// The same for any other format.
struct KeysOfParts : Scoring {
  [[nodiscard]] LATENTA_DEVICE float channel(const KeyRow& row, int i) const {
    return parts.channel(Role::kLatent, i).of(row.page, row.row);
  }

  RowParts parts;
};

/// A thread takes a key, and a few heads at a time.
template <typename Keys>
__global__ void __launch_bounds__(kThreads, 4)
    general_index_kernel(const __grid_constant__ Keys s) {
  constexpr int kTogether = 16;
  const Stretch stretch(s);
  const KeyRow row = stretch.row_of(stretch.first + thread_id());
  float total = 0;
  for (int head = 0; row.exists && head < s.heads; head += kTogether) {
    float products[kTogether] = {};
    for (int i = 0; i < s.cache.width; ++i) {
      const float value = s.channel(row, i);
#pragma unroll
      for (int h = 0; h < kTogether; ++h)
        products[h] = fmaf(
            value, load_value(s.q.dtype, s.q.at(stretch.token, lesser(head + h, s.heads - 1)), i),
            products[h]);
    }
#pragma unroll
    for (int h = 0; h < kTogether; ++h) {
      if (head + h < s.heads) total = fmaf(relu(products[h]), stretch.weight(head + h), total);
    }
  }
  stretch.store(stretch.first + thread_id(), row, total);
}

/// Of a lane's four keys, 8 apart.
LATENTA_DEVICE int own_key(int i) { return warp_id() * kWarp + 8 * i + lane_id() / 4; }

/// Adds the 16 heads from `head` on, which lie from row `place` on among the queries.
template <DType kType>
LATENTA_DEVICE void add_heads(const Stretch& stretch, int head, int place, const float (&scales)[4],
                              float (&totals)[4]) {
  const int keys = Tile::down_then_across(warp_id() * kWarp, 0);
  const int queries = kQueries + Tile::across_then_down(place, 0);
  float products[2][2][4] = {};
#pragma unroll
  for (int chunk = 0; chunk < Tile::kChunks; chunk += 2) {
    const Fragment b = load_matrices<false>(Tile::moved(queries, 0, chunk));
#pragma unroll
    for (int m = 0; m < 2; ++m)
      mma_pair<kType>(products[m], load_matrices<false>(Tile::moved(keys, 16 * m, chunk)), b);
  }
#pragma unroll
  for (int h = 0; h < 4; ++h) {
    const float weight = stretch.weight(head + h / 2 * 8 + lane_id() % 4 * 2 + h % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      totals[i] =
          fmaf(relu(products[i / 2][h / 2][i % 2 * 2 + h % 2] * scales[i]), weight, totals[i]);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 3) mma_index_kernel(const __grid_constant__ Scoring s) {
  using KeyRows = RowsOfThread<kKeys, kThreads>;
  using HeadRows = RowsOfThread<kHeads, kThreads>;
  const Stretch stretch(s);
  if (stretch.first >= stretch.seen || stretch.first + kKeys <= stretch.skipped)
    return stretch.store(stretch.first + thread_id(), {}, 0);
  const bool quantised = s.cache.scale.present;
#pragma unroll 4
  for (int i = 0; i < KeyRows::kCount; ++i) {
    const KeyRow row = stretch.row_of(stretch.first + KeyRows::row(i));
    const int count = row.exists ? s.cache.width : 0;
    if (quantised) {
      Tile::copy_bytes<kDepth>(0, KeyRows::row(i), row.values, count);
    } else {
      Tile::copy_row(0, KeyRows::row(i), Run(row.values, 0, count / kChunkValues));
    }
  }
  KeyRow rows[4];
  float scales[4];
  float totals[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rows[i] = stretch.row_of(stretch.first + own_key(i));
    scales[i] = quantised && rows[i].exists ? s.cache.scale_in(rows[i].scales, 0) : 1;
  }
  for (int head = 0; head < s.heads; head += kHeads) {
    if (head > 0) sync_block();
    for (int i = 0; i < HeadRows::kCount; ++i) {
      const int own = head + HeadRows::row(i);
      Tile::copy_row(
          kQueries, HeadRows::row(i),
          Run(s.q.at(stretch.token, own), 0, own < s.heads ? s.cache.width / kChunkValues : 0));
    }
    commit_copies();
    wait_for_copies<0>();
    for (int i = 0; quantised && head == 0 && i < KeyRows::kCount; ++i)
      Tile::widen_bytes<kType, kDepth>(s.cache.latent.dtype, 0, KeyRows::row(i),
                                       [](int /*first*/) { return 1.0F; });
    sync_block();
    for (int place = 0; place < lesser(kHeads, s.heads - head); place += 16)
      add_heads<kType>(stretch, head + place, place, scales, totals);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float total = sum_of_lanes<4>(totals[i]);
    if (lane_id() % 4 == i) stretch.store(stretch.first + own_key(i), rows[i], total);
  }
}

bool suits_tensor_cores(const TensorView& q, const Cache& cache) {
  return cache.gap() == 0 && cache.latent().groups <= 1 && q.dtype != DType::kFloat32 &&
         q.size() > 0 && q.shape[2] <= kDepth && rows_are_aligned(q, 2, kChunk) &&
         rows_are_aligned(cache.latent_rows(), 2, kChunk);
}

void run(const IndexScoresArgs& args, const Launch& launch) {
  const Gpu gpu(launch);
  const Cache cache(args.key_cache);
  const Index columns = args.out.shape[1];
  const Scoring scoring{
      .q = Strided(args.q),
      .weights = Strided(args.head_weights),
      .cache = CacheRows(cache),
      .block_table = Strided(args.block_table),
      .seq_lens = Strided(args.seq_lens),
      .sequences = {Strided(args.cu_seqlens_q), args.seq_lens.shape[0], args.q.shape[0]},
      .visible = Strided(args.visible),
      .first_visible = Strided(args.first_visible),
      .out = Strided(args.out),
      .pages = cache.pages,
      .heads = static_cast<int>(args.q.shape[1]),
      .columns = static_cast<int>(columns),
      .room = static_cast<int>(std::min(args.block_table.shape[1] * cache.page_size, columns)),
      .scale =
          1 / std::sqrt(static_cast<float>(std::max<Index>(args.q.shape[1] * args.q.shape[2], 1))),
      .causal = args.causal,
      .error_word = gpu.error_word()};
  const Index blocks = args.q.shape[0] * ceil_div(columns, kKeys);
  if (cache.reader == Reader::kParts) {
    return gpu.run(general_index_kernel<KeysOfParts>, {blocks, kThreads},
                   KeysOfParts{scoring, RowParts(cache)});
  }
  if (!decide(suits_tensor_cores(args.q, cache)))
    return gpu.run(general_index_kernel<PlainKeys>, {blocks, kThreads}, PlainKeys{scoring});
  gpu.run(args.q.dtype == DType::kBFloat16 ? mma_index_kernel<DType::kBFloat16>
                                           : mma_index_kernel<DType::kFloat16>,
          {blocks, kThreads, kSharedBytes}, scoring);
}

}  // namespace

constinit const Kernel<IndexScoresArgs> kIndexScores{run};

}  // namespace latenta::cuda
