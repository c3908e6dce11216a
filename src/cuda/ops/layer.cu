#include <algorithm>

#include "cuda/gpu.hpp"
#include "cuda/load/rows.cuh"
#include "cuda/load/sequences.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 256;

struct Count {
  Strided source;
  Strided out;
  Index size;
  Index first;
  Index step;
  Index most;
};

__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ Count c) {
  const Index i = grid_thread();
  if (i >= c.size) return;
  const Index steps = c.source.present ? c.source.index(i) - c.source.index(0) : i;
  store_index(c.out, i, lesser(greater<Index>(c.first + c.step * steps, 0), c.most));
}

void count(const CountArgs& args, const Launch& launch) {
  const Index size = args.out.shape[0];
  Gpu(launch).run(
      count_kernel, {ceil_div(size, kThreads), kThreads},
      Count{Strided(args.source), Strided(args.out), size, args.first, args.step, args.most});
}

struct VisibleKeys {
  Sequences sequences;
  Strided seq_lens;
  Strided visible;
  Strided counts;
  Strided scored;
  Index top_k;
  bool causal;
  Strided keys;
  Index rate;
};

/// A thread takes the sequence and the token of its number. The kernels that use the results
/// report bad lengths and offsets.
__global__ void __launch_bounds__(kThreads)
    visible_keys_kernel(const __grid_constant__ VisibleKeys v) {
  const Index i = grid_thread();
  if (i < v.sequences.count)
    store_index(v.scored, i, v.seq_lens.index(i) > v.top_k ? v.seq_lens.index(i) / v.rate : 0);
  if (i >= v.sequences.tokens) return;
  Index keys = 0;
  if (const Index b = v.sequences.of(i); b >= 0) {
    const Index later = v.causal ? v.sequences.offsets.index(b + 1) - 1 - i : 0;
    keys = greater<Index>(v.seq_lens.index(b) - later, 0);
  }
  store_index(v.visible, i, keys);
  store_index(v.keys, i, keys / v.rate);
  store_index(v.counts, i, lesser(keys, v.top_k));
}

void visible_keys(const VisibleKeysArgs& args, const Launch& launch) {
  const Sequences sequences{Strided(args.offsets), args.seq_lens.shape[0], args.visible.shape[0]};
  const Index threads = std::max(sequences.count, sequences.tokens);
  Gpu(launch).run(
      visible_keys_kernel, {ceil_div(threads, kThreads), kThreads},
      VisibleKeys{sequences, Strided(args.seq_lens), Strided(args.visible), Strided(args.counts),
                  Strided(args.scored), args.top_k, args.causal, Strided(args.keys), args.rate});
}

struct Expansion {
  Strided groups;
  Strided visible;
  Strided out;
  Index tokens;
  Index width;
  Index rate;
  Index chosen;
};

__global__ void __launch_bounds__(kThreads) expand_kernel(const __grid_constant__ Expansion e) {
  const Index t = grid_thread() / e.width;
  const Index i = grid_thread() % e.width;
  if (t >= e.tokens) return;
  const Index place = expanded_place(i, e.visible.index(t), e.rate, e.chosen,
                                     [&](Index j) { return e.groups.index(t, j); });
  *reinterpret_cast<std::int32_t*>(e.out.at(t, i)) = static_cast<std::int32_t>(place);
}

void expand_groups(const ExpandGroupsArgs& args, const Launch& launch) {
  Gpu(launch).run(expand_kernel, {ceil_div(args.out.size(), kThreads), kThreads},
                  Expansion{Strided(args.groups), Strided(args.visible), Strided(args.out),
                            args.out.shape[0], args.out.shape[1], args.rate, args.groups.shape[1]});
}

struct Scaling {
  Strided heads;
  Strided gates;
  Strided query_scale;
  Strided slope;
  Strided bias;
  Index rows;
  Index count;
  int width;
  float factor;
};

/// A warp takes a head.
__global__ void __launch_bounds__(kThreads) scale_kernel(const __grid_constant__ Scaling s) {
  if (grid_warp() >= s.rows) return;
  const Index t = grid_warp() / s.count;
  const Index h = grid_warp() % s.count;
  float factor = s.query_scale.present ? s.query_scale.number(t) : 1;
  if (s.slope.present) {
    factor = load_value(s.slope.dtype, s.slope.at(h), 0) * (factor - 1) +
             load_value(s.bias.dtype, s.bias.at(h), 0);
  }
  for (int i = lane_id(); i < s.width; i += kWarp) {
    float value = load_value(s.heads.dtype, s.heads.at(t, h), i) * (factor * s.factor);
    if (s.gates.present) value /= 1 + expf(-load_value(s.gates.dtype, s.gates.at(t, h, i), 0));
    store_value(s.heads.dtype, s.heads.at(t, h), i, value);
  }
}

void scale_heads(const ScaleHeadsArgs& args, const Launch& launch) {
  const auto& own = args.head_scaling;
  const Index rows = args.heads.shape[0] * args.heads.shape[1];
  Gpu(launch).run(
      scale_kernel, {ceil_div(rows, kThreads / kWarp), kThreads},
      Scaling{Strided(args.heads), Strided(args.gates), Strided(args.query_scale),
              own ? Strided(own->slope) : Strided(), own ? Strided(own->bias) : Strided(), rows,
              args.heads.shape[1], static_cast<int>(args.heads.shape[2]), args.factor});
}

struct IndexRows {
  Strided source;
  Strided gain;
  Strided shift;
  Strided cos_sin;
  Strided positions;
  Strided out;
  Index rows;
  Index table_rows;
  int heads;
  int width;
  int pairs;
  float eps;
  Pairing pairing;
  Strided slots;
  std::int32_t* error_word;
};

/// A warp's row, normalised as it is read.
class IndexRow {
 public:
  LATENTA_DEVICE IndexRow(const IndexRows& r, const std::byte* row) : r_(r), row_(row) {
    if (!r.gain.present) return;
    float sum = 0;
    for (int i = lane_id(); i < r.width; i += kWarp) sum += stored(i);
    mean_ = sum_of_lanes(sum) / static_cast<float>(r.width);
    float squares = 0;
    for (int i = lane_id(); i < r.width; i += kWarp)
      squares = fmaf(stored(i) - mean_, stored(i) - mean_, squares);
    inverse_ = 1 / sqrtf(sum_of_lanes(squares) / static_cast<float>(r.width) + r.eps);
  }

  [[nodiscard]] LATENTA_DEVICE float operator[](int i) const {
    if (!r_.gain.present) return stored(i);
    return fmaf((stored(i) - mean_) * inverse_, load_value(r_.gain.dtype, r_.gain.data, i),
                load_value(r_.shift.dtype, r_.shift.data, i));
  }

 private:
  [[nodiscard]] LATENTA_DEVICE float stored(int i) const {
    return load_value(r_.source.dtype, row_, i);
  }

  const IndexRows& r_;
  const std::byte* row_;
  float mean_ = 0;
  float inverse_ = 1;
};

__global__ void __launch_bounds__(kThreads) index_rows_kernel(const __grid_constant__ IndexRows r) {
  if (grid_warp() >= r.rows) return;
  const Index token = grid_warp() / r.heads;
  const IndexRow row(r, r.source.at(token, grid_warp() % r.heads));
  std::byte* target = r.out.at(token, grid_warp() % r.heads);
  const Index position = r.pairs > 0 ? r.positions.index(token) : -1;
  const int pairs = position >= 0 && position < r.table_rows ? r.pairs : 0;
  const bool is_lost = pairs < r.pairs && r.slots.present && r.slots.index(token) >= 0;
  if (is_lost) report(r.error_word, BadIndex::kPreprocessPosition);
  const bool read_halves = r.pairing == Pairing::kHalves;
  const bool store_halves = r.pairing != Pairing::kAdjacent;
  for (int i = lane_id(); i < pairs; i += kWarp) {
    float a = row[read_halves ? i : 2 * i];
    float b = row[read_halves ? pairs + i : 2 * i + 1];
    const std::byte* angles = r.cos_sin.at(position);
    turn(a, b, load_value(r.cos_sin.dtype, angles, i),
         load_value(r.cos_sin.dtype, angles, pairs + i));
    store_value(r.out.dtype, target, store_halves ? i : 2 * i, a);
    store_value(r.out.dtype, target, store_halves ? pairs + i : 2 * i + 1, b);
  }
  for (int i = 2 * pairs + lane_id(); i < r.width; i += kWarp)
    store_value(r.out.dtype, target, i, is_lost ? kNaN : row[i]);
}

void index_rows(const IndexRowsArgs& args, const Launch& launch) {
  const Gpu gpu(launch);
  const TensorView table = args.cos_sin.value_or(TensorView{});
  const IndexRows rows{.source = Strided(args.source),
                       .gain = args.norm ? Strided(args.norm->weight) : Strided(),
                       .shift = args.norm ? Strided(args.norm->bias) : Strided(),
                       .cos_sin = Strided(args.cos_sin),
                       .positions = Strided(args.positions),
                       .out = Strided(args.out),
                       .rows = args.source.shape[0] * args.source.shape[1],
                       .table_rows = table.shape[0],
                       .heads = static_cast<int>(args.source.shape[1]),
                       .width = static_cast<int>(args.source.shape[2]),
                       .pairs = static_cast<int>(table.shape[1] / 2),
                       .eps = args.norm ? args.norm->eps : 0,
                       .pairing = args.pairing,
                       .slots = Strided(args.slots),
                       .error_word = gpu.error_word()};
  gpu.run(index_rows_kernel, {ceil_div(rows.rows, kThreads / kWarp), kThreads}, rows);
}

}  // namespace

constinit const Kernel<CountArgs> kCountIndices{count};
constinit const Kernel<VisibleKeysArgs> kVisibleKeys{visible_keys};
constinit const Kernel<ExpandGroupsArgs> kExpandGroups{expand_groups};
constinit const Kernel<ScaleHeadsArgs> kScaleHeads{scale_heads};
constinit const Kernel<IndexRowsArgs> kIndexRows{index_rows};

}  // namespace latenta::cuda
