// Attention without tensor cores: for float32, and for any width, alignment and row of parts. A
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

struct Shared {
  const std::byte* keys[2][kKeys];  ///< Null for a page that does not exist
  const std::byte* values[kKeys];
  const std::byte* scales[kKeys];
  int pages[kKeys];
  int rows[kKeys];     ///< Within their pages
  bool absent[kKeys];  ///< Its index is negative
  float key_tile[kKeys][kDepth + 1];
  PaddedColumn query_tile[kDepth];
  PaddedColumn weights[kKeys];
  Column keep;
  Column sums;
};

LATENTA_DEVICE void locate_key(const Attention& a, const Task& task, int key, Shared& shared) {
  Index outer = task.sequence;
  int row = task.key_origin + key;
  bool exists = true;
  bool absent = false;
  if (a.places.block_table.present) {
    const Page page(a.places, task.sequence, key);
    exists = page.exists(a.places);
    absent = page.is_none(a.places);
    if (!exists && !absent) Page::report_missing(a);
    const std::array<unsigned, 2> place = page.place(a.places, key);
    outer = place[0];
    row = static_cast<int>(place[1]);
  }
  shared.absent[thread_id()] = absent;
  shared.pages[thread_id()] = static_cast<int>(outer);
  shared.rows[thread_id()] = row;
  const auto address = [&](const Strided& tensor) {
    return exists ? tensor.at(outer, row, task.kv_head) : nullptr;
  };
  shared.keys[0][thread_id()] = address(a.k[0]);
  shared.keys[1][thread_id()] = address(a.k[1]);
  shared.values[thread_id()] = address(a.v);
  shared.scales[thread_id()] = address(a.k_scale);
}

/// Gives `read(key)` for a key that has a row.
template <typename Read>
LATENTA_DEVICE auto or_missing(const std::byte* const* rows, const Shared& shared, Read read) {
  return [=, &shared](int key) {
    if (rows[key] == nullptr) return shared.absent[key] ? 0 : kNaN;
    return read(key);
  };
}

/// The kernel's parameter, for each kind of row. Its functions give what reads one channel of any
/// key in a tile.
struct PlainRows {
  [[nodiscard]] LATENTA_DEVICE auto channel(const std::byte* const* rows, DType dtype, int i,
                                            const Shared& shared) const {
    const Index scale = is_quantised(dtype) ? i / a.scale_width * a.k_scale.strides[2] : 0;
    const Index offset = across_strips(i * size_of(dtype), a.gap);
    return or_missing(rows, shared, [=, &shared](int key) {
      if (!is_quantised(dtype)) return load_value(dtype, rows[key] + offset, 0);
      return load_byte(dtype, rows[key] + offset) *
             *reinterpret_cast<const float*>(shared.scales[key] + scale);
    });
  }

  [[nodiscard]] LATENTA_DEVICE auto key(int span, int i, const Shared& shared) const {
    return channel(shared.keys[span], a.k[span].dtype, i, shared);
  }

  [[nodiscard]] LATENTA_DEVICE auto value(int i, const Shared& shared) const {
    return channel(shared.values, a.v.dtype, i, shared);
  }

  Attention a;
};

struct RowsOfParts {
  [[nodiscard]] LATENTA_DEVICE auto key(int span, int i, const Shared& shared) const {
    const PartChannel channel = parts.channel(span == 1 ? Role::kRope : Role::kLatent, i);
    const auto read = [=, &shared](int key) {
      return channel.of(shared.pages[key], shared.rows[key]);
    };
    return or_missing(shared.keys[span], shared, read);
  }

  [[nodiscard]] LATENTA_DEVICE auto value(int i, const Shared& shared) const {
    return key(0, i, shared);
  }

  Attention a;
  RowParts parts;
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
        const auto stored = rows.key(span, channel, shared);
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

/// Turns the products of this thread's row into weights. It sees those from `old` to `seen`.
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
    if (thread_id() < keys && shared.absent[thread_id()]) {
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
      const Column more = weighted_sum(shared.weights, keys, rows.value(column_at(i), shared));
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

template <typename Rows>
void run_on(const Gpu& gpu, const Rows& rows, Index blocks) {
  constexpr int kBytes = kTaskBytes + sizeof(Shared);
  static_assert(kBytes <= kSharedWithoutAsking);
  gpu.run(general_attention_kernel<Rows>, {blocks, kThreads, kBytes}, rows);
}

}  // namespace

void run_general(const Gpu& gpu, const Attention& attention, Index blocks) {
  run_on(gpu, PlainRows{attention}, blocks);
}

void run_general(const Gpu& gpu, const Attention& attention, Index blocks,
                 const LatentCache& of_parts) {
  run_on(gpu, RowsOfParts{attention, RowParts(Cache(of_parts))}, blocks);
}

}  // namespace latenta::cuda
