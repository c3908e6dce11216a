// mrope with norms, a cache, or any table of angles. A warp takes a head, and a lane whole pairs.
#include "core/sections.hpp"
#include "cuda/gpu.hpp"
#include "cuda/load/values.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 128;

/// q or k.
struct Heads {
  Heads(const std::optional<TensorView>& heads, const std::optional<HeadNorm>& norm)
      : rows(heads),
        weight(norm ? norm->weight : std::nullopt),
        count(heads ? heads->shape[1] : 0),
        width(heads ? static_cast<int>(heads->shape[2]) : 0),
        eps(norm ? norm->eps : 0),
        offset(norm ? norm->offset : 0),
        has_norm(norm.has_value()) {}

  [[nodiscard]] LATENTA_DEVICE float gain(int i) const {
    return weight.present ? offset + load_value(weight.dtype, weight.data, i) : 1;
  }

  Strided rows;
  Strided weight;
  Index count;
  int width;
  float eps;
  float offset;
  bool has_norm;
};

struct NormRope {
  Heads q;
  Heads k;
  Strided positions;
  Strided cos_sin;
  Strided axes;
  Sections sections;
  Strided slots;
  Strided keys;
  Strided v;
  Strided values;
  Index tokens;
  Index table_rows;
  Index position_rows;
  Index page_size;
  Index room;
  int value_width;
  int columns;  ///< Cosines in a row of the table
  int first;
  int pairs;
  bool adjacent;
  bool per_channel;
  bool inverse;
  bool norm_after;
  std::int32_t* error_word;
};

class Head {
 public:
  LATENTA_DEVICE Head(const NormRope& n, const Heads& heads, Index token, Index head,
                      bool is_padding)
      : n_(n), heads_(heads), token_(token), row_(heads.rows.at(token, head)), pairs_(n.pairs) {
    for (Index axis = 0; axis < n.position_rows; ++axis) {
      const Index position = n.positions.index(axis, token);
      known_ &= position >= 0 && position < n.table_rows;
    }
    if (!known_ && is_padding) pairs_ = 0;
    if (!known_ && !is_padding) report(n.error_word, BadIndex::kMropePosition);
  }

  /// `copy` is the head's row of the cache, or null.
  LATENTA_DEVICE void rewrite(std::byte* copy) const {
    float factor = 1;
    if (heads_.has_norm) {
      float squares = 0;
      if (n_.norm_after) {
        for_each([&](int /*i*/, float value) { squares = fmaf(value, value, squares); });
      } else {
        for (int i = lane_id(); i < heads_.width; i += kWarp)
          squares = fmaf(stored(i), stored(i), squares);
      }
      factor = 1 / sqrtf(sum_of_lanes(squares) / static_cast<float>(heads_.width) + heads_.eps);
    }
    for_each([&](int i, float value) {
      const float result = (n_.norm_after ? value * heads_.gain(i) : value) * factor;
      store_value(heads_.rows.dtype, row_, i, result);
      if (copy != nullptr) store_value(n_.keys.dtype, copy, i, result);
    });
  }

 private:
  [[nodiscard]] LATENTA_DEVICE float stored(int i) const {
    return load_value(heads_.rows.dtype, row_, i);
  }

  [[nodiscard]] LATENTA_DEVICE float weighed(int i) const {
    return n_.norm_after ? stored(i) : stored(i) * heads_.gain(i);
  }

  /// own * cos + partner * sin, by the angle in a column of the table.
  [[nodiscard]] LATENTA_DEVICE float turned(float own, float partner, int column) const {
    const Index axis = n_.axes.present ? n_.axes.index(column) : n_.sections.row_of(column);
    if (axis < 0 || axis >= n_.position_rows) {
      report(n_.error_word, BadIndex::kMropePosition);
      return kNaN;
    }
    if (!known_) return kNaN;
    const std::byte* angles = n_.cos_sin.at(n_.positions.index(axis, token_));
    return fmaf(n_.inverse ? -partner : partner,
                load_value(n_.cos_sin.dtype, angles, n_.columns + column),
                own * load_value(n_.cos_sin.dtype, angles, column));
  }

  /// Calls `body(channel, value)` for each of this lane's channels, after the rotation.
  template <typename Body>
  LATENTA_DEVICE void for_each(const Body& body) const {
    for (int i = lane_id(); i < pairs_; i += kWarp) {
      const int first = n_.adjacent ? 2 * i : i;
      const int second = n_.adjacent ? 2 * i + 1 : pairs_ + i;
      const float a = weighed(n_.first + first);
      const float b = weighed(n_.first + second);
      body(n_.first + first, turned(a, -b, n_.per_channel ? first : i));
      body(n_.first + second, turned(b, a, n_.per_channel ? second : i));
    }
    for (int i = lane_id(); i < heads_.width - 2 * pairs_; i += kWarp) {
      const int channel = i < n_.first ? i : i + 2 * pairs_;
      body(channel, weighed(channel));
    }
  }

  const NormRope& n_;
  const Heads& heads_;
  Index token_;
  std::byte* row_;
  int pairs_;
  bool known_ = true;
};

__global__ void __launch_bounds__(kThreads, 4)
    norm_rope_kernel(const __grid_constant__ NormRope n) {
  const Index token = grid_warp() / (n.q.count + n.k.count);
  if (token >= n.tokens) return;
  const Index place = grid_warp() % (n.q.count + n.k.count);
  const bool is_key = place >= n.q.count;
  const Index head = is_key ? place - n.q.count : place;
  const Index slot = n.slots.present ? n.slots.index(token) : -1;
  if (slot >= n.room) report(n.error_word, BadIndex::kMropeSlot);
  const bool is_cached = is_key && slot >= 0 && slot < n.room;
  const auto in_cache = [&](const Strided& pages) {
    return pages.at(slot / n.page_size, slot % n.page_size, head);
  };
  Head(n, is_key ? n.k : n.q, token, head, n.slots.present && slot < 0)
      .rewrite(is_cached ? in_cache(n.keys) : nullptr);
  for (int i = lane_id(); is_cached && i < n.value_width; i += kWarp)
    store_value(n.values.dtype, in_cache(n.values), i,
                load_value(n.v.dtype, n.v.at(token, head), i));
}

void run(const MropeArgs& args, const Launch& launch) {
  const Gpu gpu(launch);
  const HeadCache cache = args.cache.value_or(HeadCache{});
  const TensorView positions =
      args.positions.rank == 1 ? args.positions.split(0, 1) : args.positions;
  const NormRope n{.q = {args.q, args.q_norm},
                   .k = {args.k, args.k_norm},
                   .positions = Strided(positions),
                   .cos_sin = Strided(args.cos_sin),
                   .axes = Strided(args.axes),
                   .sections = Sections(args),
                   .slots = args.cache ? Strided(cache.slots) : Strided(),
                   .keys = Strided(cache.keys),
                   .v = Strided(cache.v),
                   .values = Strided(cache.values),
                   .tokens = args.q.shape[0],
                   .table_rows = args.cos_sin.shape[0],
                   .position_rows = positions.shape[0],
                   .page_size = cache.keys.shape[1],
                   .room = cache.keys.shape[0] * cache.keys.shape[1],
                   .value_width = cache.v ? static_cast<int>(cache.v->shape[2]) : 0,
                   .columns = static_cast<int>(args.cos_sin.shape[1] / 2),
                   .first = static_cast<int>(args.first_channel),
                   .pairs = static_cast<int>(turned_channels(args).size() / 2),
                   .adjacent = args.pairing == Pairing::kAdjacent,
                   .per_channel = args.per_channel,
                   .inverse = args.inverse,
                   .norm_after = args.norm_after,
                   .error_word = gpu.error_word()};
  gpu.run(norm_rope_kernel,
          {ceil_div(n.tokens * (n.q.count + n.k.count), kThreads / kWarp), kThreads}, n);
}

}  // namespace

constinit const Kernel<MropeArgs> kNormRope{run};

}  // namespace latenta::cuda
