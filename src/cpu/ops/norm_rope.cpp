// mrope with norms, a cache, or any table of angles. A head is rounded once.
#include <algorithm>
#include <cmath>
#include <functional>

#include "core/arena.hpp"
#include "core/sections.hpp"
#include "cpu/load/prefetch.hpp"
#include "cpu/load/rows.hpp"
#include "cpu/ops/kernels.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

constexpr Index kTwoVectors = Index{2} * kLanes;

float* take_floats(Arena& arena, Index count) { return arena.take<float>(count + kLanes); }

/// What is the same for all tokens.
struct HeadTables {
  HeadTables(Arena& arena, const MropeArgs& args)
      : axes(take_floats(arena, args.cos_sin.shape[1] / 2)),
        gains{take_floats(arena, args.q.shape[2]),
              take_floats(arena, args.k.value_or(args.q).shape[2])} {}

  void fill(const MropeArgs& args) const {
    const Sections sections(args);
    for (Index i = 0; i < args.cos_sin.shape[1] / 2; ++i)
      axes[i] = static_cast<float>(args.axes ? index_at(*args.axes, i) : sections.row_of(i));
    fill_gains(args.q_norm, args.q.shape[2], gains[0]);
    fill_gains(args.k_norm, args.k.value_or(args.q).shape[2], gains[1]);
  }

  static void fill_gains(const std::optional<HeadNorm>& norm, Index width, float* target) {
    const bool weighs = norm && norm->weight;
    std::fill_n(target, round_up(width, kLanes), weighs ? norm->offset : 1);
    if (weighs) add_row(norm->weight->dtype, norm->weight->at(0), width, 1, target);
  }

  float* axes;  ///< Of each cosine
  std::array<float*, 2> gains;
};

/// A thread's rows. A turned channel becomes its value times `cos`, plus its partner's times `sin`.
struct HeadRowsScratch {
  HeadRowsScratch(Arena& arena, const MropeArgs* args)
      : table(take_floats(arena, args->cos_sin.shape[1] + kLanes)),
        cos(take_floats(arena, turned_channels(*args).size())),
        sin(take_floats(arena, turned_channels(*args).size())),
        head(take_floats(arena, std::max(args->q.shape[2], args->k.value_or(args->q).shape[2]))) {}

  float* table;
  float* cos;
  float* sin;
  float* head;
};

/// False for a token that has no row of the table, which only one that is not cached may be.
bool find_angles(const MropeArgs& args, const HeadTables& tables, Index token,
                 const HeadRowsScratch& rows) {
  const TensorView& cos_sin = args.cos_sin;
  const Index columns = cos_sin.shape[1] / 2;
  float* const cosines = rows.table;
  float* const sines = rows.table + round_up(columns, kLanes);
  const bool one_row = args.positions.rank == 1;
  for (Index axis = 0; axis < (one_row ? 1 : args.positions.shape[0]); ++axis) {
    const Index row =
        one_row ? index_at(args.positions, token) : index_at(args.positions, axis, token);
    if (row < 0 || row >= cos_sin.shape[0]) return false;
    with_dtype(cos_sin.dtype, [&]<DType kType>() {
      for (Index i = 0; i < columns; i += kLanes) {
        const auto take = [&](float* target, Index first) {
          const Vec own = load_values<kType>(cos_sin.at(row, first + i), columns - i);
          const auto follows = load(tables.axes + i) == static_cast<float>(axis);
          store(target + i, axis == 0 ? own : follows ? own : load(target + i));
        };
        take(cosines, 0);
        take(sines, columns);
      }
    });
  }
  const Index pairs = turned_channels(args).size() / 2;
  const float sign = args.inverse ? -1 : 1;
  const bool each = args.per_channel;
  if (args.pairing == Pairing::kAdjacent) {
    for (Index i = 0; i < 2 * pairs; ++i) {
      rows.cos[i] = cosines[each ? i : i / 2];
      rows.sin[i] = sines[each ? i : i / 2] * (i % 2 == 0 ? -sign : sign);
    }
    return true;
  }
  for (Index half = 0; half < 2; ++half) {
    for (Index i = 0, from = each ? half * pairs : 0; i < pairs; i += kLanes) {
      store(rows.cos + half * pairs + i, load(cosines + from + i));
      store(rows.sin + half * pairs + i, load(sines + from + i) * (half == 0 ? -sign : sign));
    }
  }
  return true;
}

/// Calls `use(i, values)` for each vector of the source; returns sums of its squares.
template <DType kType, typename Use>
[[gnu::always_inline]] inline Vec read_head(const std::byte* source, Index width, const Use& use) {
  std::array<Vec, 2> squares{};
  const auto take = [&](Index i, Index left, Vec& sum) __attribute__((always_inline)) {
    const Vec values = load_values<kType>(source + i * size_of(kType), left);
    sum = fma(values, values, sum);
    use(i, values);
  };
  Index i = 0;
  for (; i + kTwoVectors <= width; i += kTwoVectors) {
    take(i, kLanes, squares[0]);
    take(i + kLanes, kLanes, squares[1]);
  }
  for (; i < width; i += kLanes) take(i, width - i, squares[0]);
  return squares[0] + squares[1];
}

/// head = source * gains; returns the sum of the source's squares.
template <DType kType>
[[gnu::always_inline]] inline float widen_head(const std::byte* source, Index width,
                                               const float* gains, float* head) {
  const auto keep = [&](Index i, Vec values) __attribute__((always_inline)) {
    store(head + i, gains == nullptr ? values : values * load(gains + i));
  };
  return joined(read_head<kType>(source, width, keep), 1, std::plus())[0];
}

[[gnu::always_inline]] inline void turn_head(float* x, Index pairs, bool adjacent, const float* cos,
                                             const float* sin) {
  const auto in_vectors = [](Index count, const auto& body) __attribute__((always_inline)) {
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) body(i, Index{sizeof(Vec)});
    if (i < count) body(i, 4 * (count - i));
  };
  if (adjacent) {
    return in_vectors(2 * pairs, [&](Index i, Index bytes) __attribute__((always_inline)) {
      const Vec own = load(x + i);
      const Vec others = exchanged<1>(own, std::make_integer_sequence<int, kLanes>());
      store_first(x + i, fma(others, load(sin + i), own * load(cos + i)), bytes);
    });
  }
  in_vectors(pairs, [&](Index i, Index bytes) __attribute__((always_inline)) {
    const Vec a = load(x + i);
    const Vec b = load(x + pairs + i);
    store_first(x + i, fma(b, load(sin + i), a * load(cos + i)), bytes);
    store_first(x + pairs + i, fma(a, load(sin + pairs + i), b * load(cos + pairs + i)), bytes);
  });
}

/// One token's heads of q or of k.
struct HeadPass {
  std::byte* first;
  Index stride;
  Index count;
  Index ahead;  ///< Bytes to the rows that are prefetched
  Index width;
  Range turned;
  bool adjacent;
  std::optional<float> eps;
  bool norm_after;
  const float* gains;

  [[nodiscard]] float factor_for(float squares) const {
    return eps ? 1 / std::sqrt(squares * (1 / static_cast<float>(width)) + *eps) : 1;
  }
};

/// As in Qwen's models: normed first, with the leading channels turned in halves of whole vectors.
bool stays_in_registers(const HeadPass& pass) {
  return pass.eps && !pass.norm_after && !pass.adjacent && pass.turned.begin == 0 &&
         pass.turned.end % (2 * kTwoVectors) == 0 && pass.width % kTwoVectors == 0;
}

/// Of four heads from `first` on, so that their sums and roots overlap; past the last, of that one.
template <DType kType>
[[gnu::always_inline]] inline std::array<float, 4> four_factors(const HeadPass& pass, Index first) {
  std::array<Vec, 4> squares{};
#pragma GCC unroll 4
  for (Index i = 0; i < 4; ++i) {
    const std::byte* row = pass.first + std::min(first + i, pass.count - 1) * pass.stride;
    squares[i] = read_head<kType>(row, pass.width, [](Index, Vec) {});
  }
  const Vec sums = sum_groups<1>(squares);
  return {pass.factor_for(sums[0]), pass.factor_for(sums[1]), pass.factor_for(sums[2]),
          pass.factor_for(sums[3])};
}

/// Reads each head twice, and stores only its result.
template <DType kType>
void pass_heads_in_registers(const HeadPass pass, const HeadRowsScratch rows) {
  const Index pairs = pass.turned.end / 2;
  std::array<float, 4> factors{};
  for (Index head = 0; head < pass.count; ++head) {
    std::byte* row = pass.first + head * pass.stride;
    prefetch_row(row + pass.ahead, pass.width * size_of(kType));
    if (head % 4 == 0) factors = four_factors<kType>(pass, head);
    const Vec factor = splat(factors[head % 4]);
    const auto weighed = [&](Index i) __attribute__((always_inline)) {
      return load_values<kType>(row + i * size_of(kType), kLanes) * load(pass.gains + i);
    };
    const auto put = [&](Index i, Vec low, Vec high) __attribute__((always_inline)) {
      store_two<kType>(row + i * size_of(kType), low * factor, high * factor);
    };
    const auto turned = [&](Index i, Vec own, Vec other) __attribute__((always_inline)) {
      return fma(other, load(rows.sin + i), own * load(rows.cos + i));
    };
    for (Index i = 0, j = pairs; i < pairs; i += kTwoVectors, j += kTwoVectors) {
      const std::array a{weighed(i), weighed(i + kLanes)};
      const std::array b{weighed(j), weighed(j + kLanes)};
      put(i, turned(i, a[0], b[0]), turned(i + kLanes, a[1], b[1]));
      put(j, turned(j, b[0], a[0]), turned(j + kLanes, b[1], a[1]));
    }
    for (Index i = 2 * pairs; i < pass.width; i += kTwoVectors)
      put(i, weighed(i), weighed(i + kLanes));
  }
}

/// By value: stores to the heads could alias anything that is behind a reference.
template <DType kType>
void pass_heads(const HeadPass pass, const HeadRowsScratch rows) {
  if (stays_in_registers(pass)) return pass_heads_in_registers<kType>(pass, rows);
  const bool before = pass.eps && !pass.norm_after;
  for (Index head = 0; head < pass.count; ++head) {
    std::byte* row = pass.first + head * pass.stride;
    prefetch_row(row + pass.ahead, pass.width * size_of(kType));
    float squares = widen_head<kType>(row, pass.width, before ? pass.gains : nullptr, rows.head);
    turn_head(rows.head + pass.turned.begin, pass.turned.size() / 2, pass.adjacent, rows.cos,
              rows.sin);
    if (pass.eps && pass.norm_after) {
      squares = widen_head<DType::kFloat32>(reinterpret_cast<const std::byte*>(rows.head),
                                            pass.width, pass.gains, rows.head);
    }
    store_row(rows.head, pass.width, pass.factor_for(squares), kType, row);
  }
}

void pass_token(const MropeArgs& args, const HeadTables& tables, Index token,
                const HeadRowsScratch& rows) {
  const Range turned = find_angles(args, tables, token, rows) ? turned_channels(args) : Range{};
  const auto pass = [&](const TensorView& heads, const std::optional<HeadNorm>& norm,
                        const float* gains) {
    const Range used = norm ? Range{0, heads.shape[2]} : turned;
    const Index size = size_of(heads.dtype);
    with_dtype(heads.dtype, [&]<DType kType>() {
      pass_heads<kType>({.first = heads.at(token, 0, used.begin),
                         .stride = heads.strides[1] * size,
                         .count = used.size() > 0 ? heads.shape[1] : 0,
                         .ahead = token + 1 < heads.shape[0] ? heads.strides[0] * size : 0,
                         .width = used.size(),
                         .turned = {turned.begin - used.begin, turned.end - used.begin},
                         .adjacent = args.pairing == Pairing::kAdjacent,
                         .eps = norm ? std::optional(norm->eps) : std::nullopt,
                         .norm_after = args.norm_after,
                         .gains = gains},
                        rows);
    });
  };
  pass(args.q, args.q_norm, tables.gains[0]);
  if (args.k) pass(*args.k, args.k_norm, tables.gains[1]);
}

void copy_head(DType from, const std::byte* source, Index width, DType to, std::byte* target) {
  if (from == to) {
    std::memcpy(target, source, width * size_of(to));
    return;
  }
  with_dtype(to, [&]<DType kType>() {  // Only float32 may differ from its cache.
    for (Index i = 0; i < width; i += kLanes) {
      store_values<kType>(target + i * size_of(kType),
                          load_values<DType::kFloat32>(source + 4 * i, width - i), width - i);
    }
  });
}

void cache_token(const TensorView& k, const HeadCache& cache, Index token) {
  const Index slot = index_at(cache.slots, token);
  const auto copy = [&](const TensorView& source, const TensorView& pages) {
    for (Index head = 0; slot >= 0 && pages.shape[3] > 0 && head < source.shape[1]; ++head) {
      copy_head(source.dtype, source.at(token, head), pages.shape[3], pages.dtype,
                pages.at(slot / pages.shape[1], slot % pages.shape[1], head));
    }
  };
  copy(k, cache.keys);
  if (cache.v && cache.values) copy(*cache.v, *cache.values);
}

using HeadScratches = Repeated<HeadRowsScratch, const MropeArgs*>;

void run_heads(const MropeArgs& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const HeadTables tables(arena, args);
  const HeadScratches scratch(arena, launch.threads, &args);
  tables.fill(args);
  const int threads = threads_for(
      static_cast<double>(args.q.size() + (args.k ? args.k->size() : 0)), launch.threads);
  parallel_for(args.q.shape[0], threads, [&](Index token, int thread) {
    pass_token(args, tables, token, scratch[thread]);
    if (args.cache && args.k) cache_token(*args.k, *args.cache, token);
  });
}

std::size_t heads_scratch_size(const MropeArgs& args, const Launch& launch) {
  Arena arena;
  [[maybe_unused]] const HeadTables tables(arena, args);
  const HeadScratches scratch(arena, launch.threads, &args);
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<MropeArgs> kNormRope{run_heads, heads_scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
