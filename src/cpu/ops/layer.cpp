#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/load/rows.hpp"
#include "cpu/ops/kernels.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

void count(const CountArgs& args, const Launch& /*launch*/) {
  for (Index i = 0; i < args.out.shape[0]; ++i) {
    const Index steps = args.source ? index_at(*args.source, i) - index_at(*args.source, 0) : i;
    write(args.out.at(i), std::clamp<Index>(args.first + args.step * steps, 0, args.most));
  }
}

void visible_keys(const VisibleKeysArgs& args, const Launch& /*launch*/) {
  for (Index b = 0; b < args.seq_lens.shape[0]; ++b) {
    const Index length = index_at(args.seq_lens, b);
    const Range tokens = tokens_of(args.offsets, b);
    write(args.scored.at(b), length > args.top_k ? length / args.rate : 0);
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      const Index keys = std::max<Index>(length - (args.causal ? tokens.end - 1 - t : 0), 0);
      write(args.visible.at(t), keys);
      write(args.keys.at(t), keys / args.rate);
      write(args.counts.at(t), std::min(keys, args.top_k));
    }
  }
}

void expand_groups(const ExpandGroupsArgs& args, const Launch& launch) {
  const int threads = threads_for(static_cast<double>(8 * args.out.size()), launch.threads);
  parallel_for(args.out.shape[0], threads, [&](Index t, int /*thread*/) {
    const auto group_at = [&](Index j) { return index_at(args.groups, t, j); };
    for (Index i = 0, visible = index_at(args.visible, t); i < args.out.shape[1]; ++i) {
      const Index place = expanded_place(i, visible, args.rate, args.groups.shape[1], group_at);
      write(args.out.at(t, i), static_cast<std::int32_t>(place));
    }
  });
}

void scale_heads(const ScaleHeadsArgs& args, const Launch& launch) {
  const TensorView& heads = args.heads;
  const Index width = heads.shape[2];
  const bool gates_each = args.gates && args.gates->shape[2] > 1;
  const int threads = threads_for(static_cast<double>(4 * heads.size()), launch.threads);
  parallel_for(heads.shape[0], threads, [&](Index t, int /*thread*/) {
    for (Index h = 0; width > 0 && h < heads.shape[1]; ++h) {
      float factor = args.query_scale ? read<float>(args.query_scale->at(t)) : 1;
      if (const auto& own = args.head_scaling) {
        factor = load_any(own->slope.dtype, own->slope.at(h), 1)[0] * (factor - 1) +
                 load_any(own->bias.dtype, own->bias.at(h), 1)[0];
      }
      factor *= args.factor;
      if (args.gates && !gates_each)
        factor *= sigmoid(load_any(args.gates->dtype, args.gates->at(t, h), 1))[0];
      for (Index i = 0; i < width; i += kLanes) {
        Vec values = load_any(heads.dtype, heads.at(t, h, i), width - i) * factor;
        if (args.gates && gates_each)
          values *= sigmoid(load_any(args.gates->dtype, args.gates->at(t, h, i), width - i));
        with_dtype(heads.dtype, [&]<DType kType>() {
          store_values<kType>(heads.at(t, h, i), values, width - i);
        });
      }
    }
  });
}

/// Channels that are widened at a time, so that a row of any width needs no workspace.
constexpr Index kRun = 128;
using Run = std::array<float, kRun>;

Run run_of(DType dtype, const std::byte* row, Range channels) {
  Run values;
  load_row(dtype, row + channels.begin * size_of(dtype), channels.size(), values.data());
  return values;
}

/// One row of `index_rows`, normalised as it is read.
class IndexRow {
 public:
  IndexRow(const IndexRowsArgs& args, const std::byte* row) : args_(args), row_(row) {
    if (!args.norm) return;
    const auto width = static_cast<float>(args.source.shape[2]);
    mean_ = sum_of([](float x) { return x; }) / width;
    const float variance = sum_of([&](float x) { return (x - mean_) * (x - mean_); }) / width;
    inverse_ = 1 / std::sqrt(variance + args.norm->eps);
  }

  [[nodiscard]] Run operator[](Range channels) const {
    Run values = run_of(args_.source.dtype, row_, channels);
    if (const auto& norm = args_.norm) {
      const Run gain = run_of(norm->weight.dtype, norm->weight.at(0), channels);
      const Run shift = run_of(norm->bias.dtype, norm->bias.at(0), channels);
      for (Index i = 0; i < channels.size(); ++i)
        values[i] = (values[i] - mean_) * inverse_ * gain[i] + shift[i];
    }
    return values;
  }

 private:
  template <typename Term>
  [[nodiscard]] float sum_of(const Term& term) const {
    double sum = 0;
    for (Index first = 0, width = args_.source.shape[2]; first < width; first += kRun) {
      const Range channels{first, std::min(first + kRun, width)};
      const Run values = run_of(args_.source.dtype, row_, channels);
      for (Index i = 0; i < channels.size(); ++i) sum += term(values[i]);
    }
    return static_cast<float>(sum);
  }

  const IndexRowsArgs& args_;
  const std::byte* row_;
  float mean_ = 0;
  float inverse_ = 1;
};

void store_run(const Run& values, Range channels, DType dtype, std::byte* row) {
  store_row(values.data(), channels.size(), 1, dtype, row + channels.begin * size_of(dtype));
}

/// Turns `some` of the `pairs` of a row.
void rotate(const IndexRowsArgs& args, const IndexRow& row, const TensorView& angles, Range some,
            std::byte* target) {
  const Index pairs = angles.shape[1] / 2;
  const Range seconds{pairs + some.begin, pairs + some.end};
  const Range both{2 * some.begin, 2 * some.end};
  const bool read_halves = args.pairing == Pairing::kHalves;
  Run a = row[read_halves ? some : both];
  Run b = read_halves ? row[seconds] : Run{};
  for (Index i = 0; !read_halves && i < some.size(); ++i) {
    b[i] = a[2 * i + 1];
    a[i] = a[2 * i];
  }
  const Run cos = run_of(angles.dtype, angles.at(0), some);
  const Run sin = run_of(angles.dtype, angles.at(0), seconds);
  for (Index i = 0; i < some.size(); ++i) {
    const float first = a[i] * cos[i] - b[i] * sin[i];
    b[i] = b[i] * cos[i] + a[i] * sin[i];
    a[i] = first;
  }
  if (args.pairing != Pairing::kAdjacent) {
    store_run(a, some, args.out.dtype, target);
    return store_run(b, seconds, args.out.dtype, target);
  }
  for (Index i = some.size() - 1; i >= 0; --i) {
    a[2 * i] = a[i];
    a[2 * i + 1] = b[i];
  }
  store_run(a, both, args.out.dtype, target);
}

/// A token's row of the table, as [1, R]; with no channels if it does not turn.
TensorView angles_of(const IndexRowsArgs& args, Index token) {
  if (!args.cos_sin || !args.positions) return {};
  const Index position = index_at(*args.positions, token);
  const bool inside = position >= 0 && position < args.cos_sin->shape[0];
  return inside ? args.cos_sin->narrow(0, position, 1) : TensorView{};
}

void index_rows(const IndexRowsArgs& args, const Launch& launch) {
  const Index width = args.source.shape[2];
  const int threads = threads_for(static_cast<double>(4 * args.source.size()), launch.threads);
  parallel_for(args.source.shape[0], threads, [&](Index token, int /*thread*/) {
    const TensorView angles = angles_of(args, token);
    const Index pairs = angles.shape[1] / 2;
    for (Index head = 0; head < args.source.shape[1]; ++head) {
      const IndexRow row(args, args.source.at(token, head));
      std::byte* target = args.out.at(token, head);
      for (Index first = 0; first < pairs; first += kRun / 2)
        rotate(args, row, angles, {first, std::min(first + kRun / 2, pairs)}, target);
      for (Index first = 2 * pairs; first < width; first += kRun) {
        const Range channels{first, std::min(first + kRun, width)};
        store_run(row[channels], channels, args.out.dtype, target);
      }
    }
  });
}

}  // namespace

constinit const Kernel<CountArgs> kCountIndices{count};
constinit const Kernel<VisibleKeysArgs> kVisibleKeys{visible_keys};
constinit const Kernel<ExpandGroupsArgs> kExpandGroups{expand_groups};
constinit const Kernel<ScaleHeadsArgs> kScaleHeads{scale_heads};
constinit const Kernel<IndexRowsArgs> kIndexRows{index_rows};

}  // namespace latenta::cpu::LATENTA_ISA
