// A task is one token against a stretch of its keys. Its heads are the columns of a product, whose
// rows are weighed and added up while they are still in L1.
#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/load/part_rows.hpp"
#include "cpu/load/rows.hpp"
#include "cpu/matmul/microkernel.hpp"
#include "cpu/ops/kernels.hpp"
#include "cpu/ops/selection.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

constexpr Index kTaskKeys = 1024;

/// Keys that are located at a time.
constexpr Index kTile = 4 * kRowGroup;

/// Returns the format of the products. Pairs of bfloat16 must hold the keys exactly.
Format product_format(const Cache& cache, DType queries) {
  if (cache.reader == Reader::kParts && exact_dtype_of(cache.format) != queries)
    return Format::kFloat;
  if (cache.reader == Reader::kScaledCodes && scales_of(cache, nullptr).group % kByteRun != 0)
    return Format::kFloat;
  return format_for(queries);
}

struct ScoreShape {
  explicit ScoreShape(const IndexScoresArgs& args) : ScoreShape(args.q, Cache(args.key_cache)) {}

  ScoreShape(const TensorView& q, const Cache& cache)
      : format(product_format(cache, q.dtype)),
        heads(q.shape[1]),
        width(q.shape[2]),
        pitch(round_up(heads, kPanel)),
        words(words_for(format, width)),
        copied_row(cache.reader == Reader::kParts || cache.gap() > 0
                       ? round_up(4 * width, kCacheLine)
                       : 0) {}

  Format format;
  Index heads, width, pitch, words;
  Index copied_row;  ///< The bytes of a key that is copied before it is multiplied
};

struct ScoreTiles {
  ScoreTiles(Arena& arena, const ScoreShape& shape)
      : queries(arena.take<float>(shape.pitch * shape.words)),
        weights(arena.take<float>(shape.pitch)),
        keys(arena.take<float>(kRowGroup * kRowPitch)),
        products(arena.take<float>(kRowGroup * shape.pitch)),
        copies(arena.take<std::byte>(kTile * shape.copied_row)) {}

  float* queries;  ///< [panel][word][kPanel]
  float* weights;
  float* keys;
  float* products;  ///< [key][pitch]
  std::byte* copies;
};

/// The rows of one tile of keys.
struct KeyTile {
  Index count;
  std::array<PageRow, kTile> places;
  std::array<const std::byte*, kTile> rows;
  std::array<const std::byte*, kTile> scales;
};

class Scorer {
 public:
  Scorer(const IndexScoresArgs& args, const ScoreTiles& tiles)
      : args_(args), cache_(args.key_cache), shape_(args.q, cache_), tiles_(tiles) {}

  /// Fills `columns` of a row of scores. The tokens of its calls must not fall.
  void score_row(Index token, Range columns, std::byte* row) {
    while (tokens_of(args_.cu_seqlens_q, sequence_).end <= token) ++sequence_;
    const Index later = args_.causal ? tokens_of(args_.cu_seqlens_q, sequence_).end - 1 - token : 0;
    Index seen = index_at(args_.seq_lens, sequence_) - later;
    if (args_.visible) seen = std::min(seen, index_at(*args_.visible, token));
    seen = std::clamp(seen, columns.begin, columns.end);
    const Index first = std::clamp(args_.first_visible ? index_at(*args_.first_visible, token) : 0,
                                   columns.begin, seen);
    if (seen > first) score(sequence_, token, {first, seen}, row);
    for (Index key = columns.begin; key < first; ++key) write(row + 4 * key, kMinusInfinity);
    for (Index key = seen; key < columns.end; ++key) write(row + 4 * key, kMinusInfinity);
  }

 private:
  void score(Index sequence, Index token, Range keys, std::byte* row) {
    load_token(token);
    const auto tile_from = [&](Index key) {
      return Range{key, std::clamp(keys.end, key, key + kTile)};
    };
    KeyTile* tile = both_tiles_.data();
    KeyTile* next = tile + 1;
    locate(sequence, tile_from(keys.begin), *tile);
    for (Index key = keys.begin; key < keys.end; key += kTile, std::swap(tile, next)) {
      locate(sequence, tile_from(key + kTile), *next);
      prefetch(*next);
      Prefetcher ahead = prefetch_.spread_over(kTile * shape_.heads * shape_.words / kLanes);
      const Source stored = unbroken_rows(*tile);
      for (Index j = 0; j < stored.count; j += kRowGroup) {
        const Index count = std::min(kRowGroup, stored.count - j);
        multiply_heads(stored.with_rows(j, count), ahead);
        weigh(count, row + 4 * (key + j));
      }
    }
  }

  void locate(Index sequence, Range keys, KeyTile& tile) const {
    const Place codes = cache_.latent().codes;
    const Place scales = cache_.latent().scales;
    tile.count = keys.size();
    for_each_paged(args_.block_table, cache_.page_size, sequence, keys,
                   [&](Index page, Index row, Index j) {
                     tile.places[j] = {page, row};
                     tile.rows[j] = codes.at(page, row);
                     tile.scales[j] = scales.at(page, row);
                   });
  }

  void prefetch(const KeyTile& tile) {
    prefetch_.clear();
    if (shape_.copied_row > 0)
      return prefetch_parts(cache_, std::span(tile.places).first(tile.count), prefetch_);
    const Part& part = cache_.latent();
    prefetch_.add_each(std::span(tile.rows).first(tile.count), bytes_of(part.storage, part.width));
    if (part.groups > 0)
      prefetch_.add_each(std::span(tile.scales).first(tile.count), 4 * part.groups);
  }

  /// Returns the keys as unbroken rows of values or of scaled codes, copied if they must be.
  Source unbroken_rows(KeyTile& tile) const {
    const Part& part = cache_.latent();
    const bool has_parts = cache_.reader == Reader::kParts;
    const DType dtype = has_parts ? exact_dtype_of(cache_.format) : part.storage;
    if (has_parts) {
      read_parts(cache_, std::span(tile.places).first(tile.count),
                 {dtype, tiles_.copies, nullptr, shape_.copied_row});
    }
    for (Index j = 0; shape_.copied_row > 0 && j < tile.count; ++j) {
      std::byte* copy = tiles_.copies + j * shape_.copied_row;
      if (!has_parts)
        copy_strips(copy, 0, tile.rows[j], part.codes.gap, bytes_of(dtype, part.width));
      tile.rows[j] = copy;
    }
    return {dtype, tile.rows.data(), tile.count, 0, 0, scales_of(cache_, tile.scales.data())};
  }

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
    // As pairs of bfloat16, 8-bit keys are multiplied a group at a time, and the sums by its scale.
    const bool codes = keys.is_scaled() && shape_.format != Format::kFloat;
    std::array<float, kRowGroup> factors;
    for (; keys.first < shape_.width; keys.first += keys.width) {
      const Index word = words_for(shape_.format, keys.first);
      keys.width = std::min(kDepth * values_per_word(shape_.format), shape_.width - keys.first);
      if (codes)
        keys.width = std::min(keys.width, keys.scales.group - keys.first % keys.scales.group);
      for (Index j = 0, place = codes ? keys.first_scale() : 0; codes && j < keys.count; ++j)
        factors[j] = keys.factor_of(j, place);
      const bool in_place =
          keys.width == shape_.width && multiplies_in_place(shape_.format, keys.dtype, keys.width);
      if (!in_place) load_rows(shape_.format, keys, tiles_.keys, kRowPitch, ahead);
      for (Index head = 0; head < shape_.heads; head += kPanel) {
        multiply(Product{.format = shape_.format,
                         .rows = keys.count,
                         .columns = std::min(kPanel, shape_.heads - head),
                         .depth = words_for(shape_.format, keys.width),
                         .a = tiles_.keys,
                         .a_rows = in_place ? keys.rows : nullptr,
                         .b = tiles_.queries + head * shape_.words + word * kPanel,
                         .b_pitch = kPanel,
                         .c = tiles_.products + head,
                         .c_pitch = shape_.pitch,
                         .accumulate = word > 0,
                         .factors = codes ? factors.data() : nullptr},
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
  Cache cache_;
  ScoreShape shape_;
  ScoreTiles tiles_;
  Index sequence_ = 0;
  Index loaded_ = -1;
  std::array<KeyTile, 2> both_tiles_;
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
    for (Index task = tickets.take(); task < args.q.shape[0] * across; task = tickets.take()) {
      const Index first = task % across * kTaskKeys;
      worker.score_row(task / across, {first, std::min(first + kTaskKeys, columns)},
                       args.out.at(task / across));
    }
  });
}

std::size_t scratch_size(const IndexScoresArgs& args, const Launch& launch) {
  Arena arena;
  const Repeated<ScoreTiles, ScoreShape> tiles(arena, launch.threads, ScoreShape(args));
  return arena.workspace_size();
}

struct SelectScratch {
  SelectScratch(Arena& arena, const IndexScoresArgs* args)
      : tiles(arena, ScoreShape(*args)),
        scores(arena.take<std::byte>(4 * args->out.shape[1])),
        selection(arena, args->out.shape[1]) {}

  ScoreTiles tiles;
  std::byte* scores;
  Selection selection;
};

using Selectors = Repeated<SelectScratch, const IndexScoresArgs*>;

void run_selection(const SelectKeysArgs& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const Selectors selectors(arena, launch.threads, &args.scores);
  Tickets tickets;
  parallel(launch.threads, [&](int thread) {
    const SelectScratch own = selectors[thread];
    Scorer worker(args.scores, own.tiles);
    for (Index token = tickets.take(); token < args.places.shape[0]; token = tickets.take()) {
      const Index length = index_at(args.visible, token);
      if (length > args.places.shape[1]) worker.score_row(token, {0, length}, own.scores);
      own.selection.select({DType::kFloat32, own.scores, length}, args.places, token);
    }
  });
}

std::size_t selection_size(const SelectKeysArgs& args, const Launch& launch) {
  Arena arena;
  const Selectors selectors(arena, launch.threads, &args.scores);
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<SelectKeysArgs> kSelectKeys{run_selection, selection_size};
constinit const Kernel<IndexScoresArgs> kIndexScores{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
