// Attention without tensor cores: for float32 queries, and for any width, alignment and format. A
// thread scores one key against all rows, and then sums a few value columns for all rows.
#include "cuda/attention/attention_tasks.cuh"
#include "cuda/load/part_rows.cuh"

namespace latenta::cuda {
namespace {

constexpr int kRows = kGeneralRows;
constexpr int kKeys = kGeneralKeys;
constexpr int kThreads = kKeys;
constexpr int kRowThreads = kThreads / kRows;  ///< Share a row's softmax
constexpr int kDepth = kWarp;                  ///< Channels scored at a time
constexpr int kColumns = 4;                    ///< Of a thread; wider values take several passes

using Column = Floats<kRows>;

/// Four floats of padding spread neighbours over the banks.
struct PaddedColumn {
  Column rows;
  float padding[4];
};

/// A negative index leaves its key absent. A key whose page does not exist is missing.
enum class Presence : std::uint8_t { kPresent, kAbsent, kMissing };

/// Where the keys, or the values, of a tile are stored.
struct TileRows {
  const std::byte* spans[2][kKeys];
  const std::byte* scales[kKeys];
  int pages[kKeys];
  int rows[kKeys];
};

struct Shared {
  TileRows keys;
  TileRows values;
  Presence presence[kKeys];
  float key_tile[kKeys][kDepth + 1];
  PaddedColumn query_tile[kDepth];
  PaddedColumn weights[kKeys];
  Column keep;
  Column sums;
};

LATENTA_DEVICE void locate_key(const Attention& a, const Task& task, int key, Shared& shared) {
  const KeyPlaces& places = a.places;
  const int own = thread_id();
  std::array<unsigned, 2> place{static_cast<unsigned>(task.sequence),
                                static_cast<unsigned>(task.key_origin + key)};
  Presence presence = Presence::kPresent;
  if (places.block_table.present) {
    const Page page(places, task.sequence, key);
    place = page.place(places, key);
    if (!page.exists(places)) {
      presence = page.is_none(places) ? Presence::kAbsent : Presence::kMissing;
      if (presence == Presence::kMissing) Page::report_missing(a);
    }
  }
  shared.presence[own] = presence;
  if (presence != Presence::kPresent) return;
  const auto enter = [&](TileRows& tile, int page_size, const Strided& rows,
                         const Strided& scales) {
    const unsigned slot = (places.k_lens.present ? place[0] * places.room : 0) + place[1];
    const unsigned page = places.by_slot ? slot / page_size : place[0];
    const unsigned row = places.by_slot ? slot % page_size : place[1];
    tile.pages[own] = static_cast<int>(page);
    tile.rows[own] = static_cast<int>(row);
    tile.spans[0][own] = rows.at(page, row, task.kv_head);
    tile.scales[own] = scales.at(page, row, task.kv_head);
  };
  enter(shared.keys, places.page_size, a.k[0], a.k_scale.rows);
  enter(shared.values, places.value_page_size, a.v, a.v_scale.rows);
  shared.keys.spans[1][own] =
      a.k[1].at(shared.keys.pages[own], shared.keys.rows[own], task.kv_head);
}

/// One channel of a head's keys or values.
struct Channel {
  const TileRows& tile;
  int span;
  int index;  ///< Within the head
  int first;  ///< Where the head starts, in a row of a cache
  DType dtype;
  const GroupScales& scales;
  Index gap;
};

// Each of the two readers returns a function that reads a channel of any key in the tile.

struct ByAddress {
  [[nodiscard]] LATENTA_DEVICE auto of(const Channel& c) const {
    const Index scale = is_quantised(c.dtype) ? c.index / c.scales.width * c.scales.step : 0;
    const Index offset = across_strips(c.index * size_of(c.dtype), c.gap);
    return [=, dtype = c.dtype, rows = c.tile.spans[c.span], scales = c.tile.scales](int key) {
      if (!is_quantised(dtype)) return load_value(dtype, rows[key] + offset, 0);
      return load_byte(dtype, rows[key] + offset) *
             *reinterpret_cast<const float*>(scales[key] + scale);
    };
  }
};

struct ByPart {
  [[nodiscard]] LATENTA_DEVICE auto of(const Channel& c) const {
    return [channel = parts.channel(c.span == 1 ? Role::kRope : Role::kLatent, c.first + c.index),
            &tile = c.tile](int key) { return channel.of(tile.pages[key], tile.rows[key]); };
  }

  RowParts parts;
};

/// Gives `read(key)` for a key that has a row.
template <typename Read>
LATENTA_DEVICE auto or_missing(const Shared& shared, Read read) {
  return [=, &shared](int key) {
    if (shared.presence[key] == Presence::kPresent) return read(key);
    return shared.presence[key] == Presence::kAbsent ? 0 : kNaN;
  };
}

/// The kernel's parameter, with a reader for the keys and one for the values.
template <typename KeyReader, typename ValueReader>
struct Readers {
  [[nodiscard]] LATENTA_DEVICE auto key(int head, int span, int i, const Shared& shared) const {
    const int first = head * (span == 0 ? a.key_widths[0] : a.rope_step);
    return or_missing(
        shared, keys.of({shared.keys, span, i, first, a.k[span].dtype, a.k_scale, a.key_gap}));
  }

  [[nodiscard]] LATENTA_DEVICE auto value(int head, int i, const Shared& shared) const {
    const int first = head * a.value_width;
    return or_missing(shared,
                      values.of({shared.values, 0, i, first, a.v.dtype, a.v_scale, a.value_gap}));
  }

  Attention a;
  KeyReader keys;
  ValueReader values;
};

/// A short sum of its own for each stretch keeps rounding errors from growing with the length.
template <typename Factor>
LATENTA_DEVICE Column weighted_sum(const PaddedColumn* columns, int count, const Factor& factor) {
  Column sums{};
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const Column column = columns[i].rows;
    const float value = factor(i);
#pragma unroll
    for (int row = 0; row < kRows; ++row) sums.at[row] = fmaf(column.at[row], value, sums.at[row]);
  }
  return sums;
}

/// The products of this thread's key with each row.
template <typename Rows>
LATENTA_DEVICE Column score(const Rows& rows, const Task& task, int keys, Shared& shared) {
  const Attention& a = rows.a;
  constexpr int kWarps = kThreads / kWarp;
  Column products{};
  for (int span = 0; span < 2; ++span) {
    for (int first = 0; first < a.key_widths[span]; first += kDepth) {
      const int depth = lesser(kDepth, a.key_widths[span] - first);
      if (lane_id() < depth) {
        const int channel = first + lane_id();
        const auto stored = rows.key(task.kv_head, span, channel, shared);
#pragma unroll 8
        for (int key = warp_id(); key < keys; key += kWarps) {
          shared.key_tile[key][lane_id()] = stored(key);
        }
        for (int row = warp_id(); row < kRows; row += kWarps) {
          shared.query_tile[lane_id()].rows.at[row] =
              row < task.rows ? TaskRow(a, task, row).query(span, channel) * a.scale.query : 0;
        }
      }
      sync_block();
      if (thread_id() < keys) {
        const Column more = weighted_sum(shared.query_tile, depth,
                                         [&](int i) { return shared.key_tile[thread_id()][i]; });
#pragma unroll
        for (int row = 0; row < kRows; ++row) products.at[row] += more.at[row];
      }
      sync_block();
    }
  }
  return products;
}

/// Makes probabilities of the products of this thread's row, which sees keys `old` to `seen`.
LATENTA_DEVICE void weigh(const Attention& a, int keys, int old, int seen, OnlineSoftmax& softmax,
                          Shared& shared) {
  const int row = thread_id() / kRowThreads;
  const int first = thread_id() % kRowThreads;
  float largest = -kInfinity;
  for (int key = first; key < seen; key += kRowThreads) {
    if (key >= old) largest = fmaxf(largest, shared.weights[key].rows.at[row]);
  }
  const float keep = softmax.advance(max_of_lanes<kRowThreads>(largest), a.scale);
  if (first == 0) shared.keep.at[row] = keep;
  for (int key = first; key < keys; key += kRowThreads) {
    float& entry = shared.weights[key].rows.at[row];
    entry = key >= old && key < seen ? softmax.weigh(entry, a.scale) : 0;
  }
}

LATENTA_DEVICE void adjust_key(const Attention& a, const Task& task, int key, Column& products) {
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row < task.rows) products.at[row] = TaskRow(a, task, row).score(products.at[row], key);
  }
}

LATENTA_DEVICE void hide_key(const Attention& a, const Task& task, int key, Column& products) {
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row < task.rows && TaskRow(a, task, row).hide()[key] != std::byte{0})
      products.at[row] = -kInfinity;
  }
}

template <typename Rows>
LATENTA_DEVICE void attend_columns(const Rows& rows, const Task& task, int first_column,
                                   Shared& shared) {
  const Attention& a = rows.a;
  const int own_row = thread_id() / kRowThreads;
  const int end_key = own_row < task.rows ? TaskRow(a, task, own_row).end_key() : 0;
  const int first_key = own_row < task.rows ? TaskRow(a, task, own_row).first_key() : 0;
  const auto column_at = [&](int i) { return first_column + i * kThreads + thread_id(); };
  OnlineSoftmax softmax;
  Column outs[kColumns] = {};
  for (int first = task.first_key; first < task.end_key; first += kKeys) {
    const int keys = lesser(kKeys, task.end_key - first);
    if (thread_id() < keys) locate_key(a, task, first + thread_id(), shared);
    sync_block();
    Column products = score(rows, task, keys, shared);
    if (thread_id() < keys && a.early_scale != 0)
      adjust_key(a, task, first + thread_id(), products);
    if (thread_id() < keys && shared.presence[thread_id()] == Presence::kAbsent) {
      for (float& product : products.at) product = -kInfinity;
    }
    if (thread_id() < keys && a.hide.present) hide_key(a, task, first + thread_id(), products);
    shared.weights[thread_id()].rows = products;
    sync_block();
    weigh(a, keys, greater(first_key, first) - first, lesser(greater(end_key, first) - first, keys),
          softmax, shared);
    sync_block();
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (column_at(i) >= a.value_width) continue;
      const Column more =
          weighted_sum(shared.weights, keys, rows.value(task.kv_head, column_at(i), shared));
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        outs[i].at[row] = fmaf(outs[i].at[row], shared.keep.at[row], more.at[row]);
    }
    sync_block();
  }

  const RowTotals totals{softmax.largest * a.scale.rest, sum_of_lanes<kRowThreads>(softmax.sum)};
  if (thread_id() % kRowThreads == 0 && own_row < task.rows) {
    const TaskRow own(a, task, own_row);
    shared.sums.at[own_row] = totals.sum == 0 ? 0 : own.divisor(totals);
    own.store(totals);
  }
  sync_block();
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= task.rows) break;
    const TaskRow target(a, task, row);
    const float sum = shared.sums.at[row];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (column_at(i) >= a.value_width) continue;
      store_value(target.out_dtype(), target.out(), column_at(i),
                  normalised(outs[i].at[row], sum, 1 / sum));
    }
  }
}

template <typename Rows>
__global__ void __launch_bounds__(kThreads, kGeneralResident)
    general_attention_kernel(const __grid_constant__ Rows rows) {
  for_each_task(rows.a, [&](const Task& task) {
    // A later pass writes `sums` only after barriers of its own; or, with no keys, the same zeros.
    for (int column = 0; column < greater(rows.a.value_width, 1); column += kColumns * kThreads) {
      attend_columns(rows, task, column, *shared_at<Shared>(kTaskBytes));
    }
  });
}

template <typename Body>
void with_reader(const Cache* of_parts, const Body& body) {
  if (of_parts == nullptr) return body(ByAddress{});
  body(ByPart{RowParts(*of_parts)});
}

}  // namespace

void run_general(const Gpu& gpu, const Attention& attention, Index blocks, const Cache* keys,
                 const Cache* values) {
  constexpr int kBytes = kTaskBytes + sizeof(Shared);
  static_assert(kBytes <= kSharedWithoutAsking);
  with_reader(keys, [&]<typename KeyReader>(const KeyReader& of_keys) {
    with_reader(values, [&]<typename ValueReader>(const ValueReader& of_values) {
      using Rows = Readers<KeyReader, ValueReader>;
      gpu.run(general_attention_kernel<Rows>, {blocks, kThreads, kBytes},
              Rows{attention, of_keys, of_values});
    });
  });
}

}  // namespace latenta::cuda
