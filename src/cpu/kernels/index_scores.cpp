// A task is one token against a stretch of its keys. Its heads are the columns of a product, whose
// rows are weighed and added up while they are still in L1.
#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/blocks/cache_keys.hpp"
#include "cpu/blocks/microkernel.hpp"
#include "cpu/blocks/rows.hpp"
#include "cpu/kernels/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

constexpr Index kTaskKeys = 1024;

/// Keys that are located at a time.
constexpr Index kTile = 2 * kRowGroup;
static_assert(kTile <= kKeyTile);

struct ScoreShape {
  explicit ScoreShape(const IndexScoresArgs& args)
      : format(args.key_cache.scale ? Format::kFloat : format_for(args.q.dtype)),
        heads(args.q.shape[1]),
        width(args.q.shape[2]),
        pitch(round_up(heads, kPanel)),
        words(words_for(format, width)) {}

  Format format;
  Index heads, width, pitch, words;
};

struct ScoreTiles {
  ScoreTiles(Arena& arena, const ScoreShape& shape)
      : queries(arena.take<float>(shape.pitch * shape.words)),
        weights(arena.take<float>(shape.pitch)),
        keys(arena.take<float>(kRowGroup * kRowPitch)),
        products(arena.take<float>(kRowGroup * shape.pitch)) {}

  float* queries;  ///< [panel][word][kPanel]
  float* weights;
  float* keys;
  float* products;  ///< [key][pitch]
};

class Scorer {
 public:
  Scorer(const IndexScoresArgs& args, const ScoreTiles& tiles)
      : args_(args),
        shape_(args),
        tiles_(tiles),
        source_(args.key_cache, args.block_table, args.seq_lens) {}

  void score(Index sequence, Index token, Range keys) {
    load_token(token);
    const auto tile_from = [&](Index key) {
      return Range{key, std::clamp(keys.end, key, key + kTile)};
    };
    KeyRows* rows = both_rows_.data();
    KeyRows* next = rows + 1;
    source_.locate(sequence, 0, tile_from(keys.begin), *rows);
    for (Index key = keys.begin; key < keys.end; key += kTile, std::swap(rows, next)) {
      const Range later = tile_from(key + kTile);
      const LatentCache& cache = args_.key_cache;
      source_.locate(sequence, 0, later, *next);
      prefetch_.clear();
      for (Index j = 0; j < later.size(); ++j)
        prefetch_.add(next->key[0][j], shape_.width * size_of(cache.latent.dtype));
      Prefetcher ahead = prefetch_.spread_over(kTile * shape_.heads * shape_.words / kLanes);
      const Source stored{cache.latent.dtype,
                          rows->key[0].data(),
                          tile_from(key).size(),
                          0,
                          0,
                          scales_of(cache, rows->scale.data())};
      for (Index j = 0; j < stored.count; j += kRowGroup) {
        const Index count = std::min(kRowGroup, stored.count - j);
        multiply_heads(stored.with_rows(j, count), ahead);
        weigh(count, args_.out.at(token, key + j));
      }
    }
  }

 private:
  void load_token(Index token) {
    if (std::exchange(loaded_, token) == token) return;
    Prefetcher nothing;
    for (Index first = 0; first < shape_.heads; first += kPanel) {
      std::array<const std::byte*, kPanel> heads{};
      const Index count = std::min(kPanel, shape_.heads - first);
      for (Index i = 0; i < count; ++i) heads[i] = args_.q.at(token, first + i);
      load_columns(shape_.format, {args_.q.dtype, heads.data(), count, 0, shape_.width},
                   tiles_.queries + first * shape_.words, kPanel, nothing);
    }
    load_row(args_.head_weights.dtype, args_.head_weights.at(token), shape_.heads, tiles_.weights);
  }

  void multiply_heads(Source keys, Prefetcher& ahead) const {
    for (Index word = 0; word < shape_.words; word += kDepth) {
      keys.first = word * values_per_word(shape_.format);
      keys.width = std::min(kDepth * values_per_word(shape_.format), shape_.width - keys.first);
      load_rows(shape_.format, keys, tiles_.keys, kRowPitch, ahead);
      for (Index head = 0; head < shape_.heads; head += kPanel) {
        multiply(Product{.format = shape_.format,
                         .rows = keys.count,
                         .columns = std::min(kPanel, shape_.heads - head),
                         .depth = words_for(shape_.format, keys.width),
                         .a = tiles_.keys,
                         .b = tiles_.queries + head * shape_.words + word * kPanel,
                         .b_pitch = kPanel,
                         .c = tiles_.products + head,
                         .c_pitch = shape_.pitch,
                         .accumulate = word > 0},
                 ahead);
      }
    }
  }

  /// Four keys at a time; those past `count` are dropped.
  void weigh(Index count, std::byte* target) const {
    const Index heads = shape_.width == 0 ? 0 : shape_.heads;
    const float scale = 1 / std::sqrt(static_cast<float>(std::max<Index>(heads * shape_.width, 1)));
    for (Index key = 0; key < count; key += 4) {
      std::array<Vec, 4> sums{};
      for (Index head = 0; head < heads; head += kLanes) {
        const Vec weights = load(tiles_.weights + head);
#pragma GCC unroll 4
        for (Index i = 0; i < 4; ++i)
          sums[i] = fma(max(Vec{}, load(tiles_.products + (key + i) * shape_.pitch + head)),
                        weights, sums[i]);
      }
      const Vec totals = sum_groups<1>(sums) * scale;
      store_first(target + 4 * key, load<std::array<float, 4>>(&totals), 4 * (count - key));
    }
  }

  [[maybe_unused]] MatrixUnit unit_;
  const IndexScoresArgs& args_;
  ScoreShape shape_;
  ScoreTiles tiles_;
  PagedKeys source_;
  Index loaded_ = -1;
  std::array<KeyRows, 2> both_rows_;
  PrefetchList prefetch_;
};

void run(const IndexScoresArgs& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const Repeated<ScoreTiles, ScoreShape> tiles(arena, launch.threads, ScoreShape(args));
  const Index columns = args.out.shape[1];
  const Index across = ceil_div(columns, kTaskKeys);
  const double work = static_cast<double>(args.q.size()) * static_cast<double>(columns);
  Tickets tickets;
  parallel(threads_for(work, launch.threads), [&](int thread) {
    Scorer worker(args, tiles[thread]);
    Index sequence = 0;  // A thread's tickets only rise.
    for (Index task = tickets.take(); task < args.q.shape[0] * across; task = tickets.take()) {
      const Index token = task / across;
      while (tokens_of(args.cu_seqlens_q, sequence).end <= token) ++sequence;
      const Index later = args.causal ? tokens_of(args.cu_seqlens_q, sequence).end - 1 - token : 0;
      const Index first = task % across * kTaskKeys;
      const Index end = std::min(first + kTaskKeys, columns);
      const Index seen = std::clamp(index_at(args.seq_lens, sequence) - later, first, end);
      if (seen > first) worker.score(sequence, token, {first, seen});
      std::byte* row = args.out.at(token);
      for (Index key = seen; key < end; ++key) write(row + 4 * key, kMinusInfinity);
    }
  });
}

std::size_t scratch_size(const IndexScoresArgs& args, const Launch& launch) {
  Arena arena;
  const Repeated<ScoreTiles, ScoreShape> tiles(arena, launch.threads, ScoreShape(args));
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<IndexScoresArgs> kIndexScores{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
