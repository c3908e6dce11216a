#include <algorithm>
#include <cmath>

#include "cpu/load/rows.hpp"
#include "cpu/ops/kernels.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// A row of any value dtype.
struct RowView {
  RowView(const TensorView& matrix, Index row)
      : first(matrix.at(row)), width(matrix.shape[1]), dtype(matrix.dtype) {}

  [[nodiscard]] Vec get(Index i) const {
    return load_any(dtype, first + i * size_of(dtype), width - i);
  }

  void set(Index i, Vec values) const {
    with_dtype(dtype, [&]<DType kType>() {
      store_values<kType>(first + i * size_of(kType), values, width - i);
    });
  }

  std::byte* first;
  Index width;
  DType dtype;
};

void normalise(const RowView& source, const HeadNorm& norm, const RowView& target) {
  Vec squares{};
  for (Index i = 0; i < source.width; i += kLanes) {
    const Vec values = source.get(i);
    squares = fma(values, values, squares);
  }
  const float mean = sum_of_lanes(squares) / static_cast<float>(source.width);
  const float factor = 1 / std::sqrt(mean + norm.eps);
  for (Index i = 0; i < source.width; i += kLanes) {
    Vec values = source.get(i) * factor;
    if (const auto& weight = norm.weight)
      values *= load_any(weight->dtype, weight->at(i), source.width - i) + norm.offset;
    target.set(i, values);
  }
}

void add_norm(const AddNormArgs& args, const Launch& launch) {
  const int threads = threads_for(static_cast<double>(8 * args.source.size()), launch.threads);
  parallel_for(args.source.shape[0], threads, [&](Index t, int /*thread*/) {
    RowView row(args.source, t);
    if (args.sum) {
      const RowView sum(*args.sum, t);
      const RowView addend(args.addend.value_or(args.source), t);
      for (Index i = 0; i < row.width; i += kLanes)
        sum.set(i, args.addend ? row.get(i) + addend.get(i) : row.get(i));
      row = sum;
    }
    if (args.normed) normalise(row, args.norm, RowView(*args.normed, t));
  });
}

void gate_rows(const GateRowsArgs& args, const Launch& launch) {
  // GELU's tanh form is x * sigmoid(2 sqrt(2 / pi) * (x + 0.044715 x^3)).
  constexpr float kGeluSlope = 1.5957691216F;
  constexpr float kGeluCube = kGeluSlope * 0.044715F;
  const Index width = args.out.shape[1];
  const Vec limit = splat(args.gating.limit.value_or(-kMinusInfinity));
  const int threads = threads_for(static_cast<double>(16 * args.out.size()), launch.threads);
  parallel_for(args.out.shape[0], threads, [&](Index t, int /*thread*/) {
    const RowView out(args.out, t);
    for (Index i = 0; i < width; i += kLanes) {
      Vec gate = load_values<DType::kFloat32>(args.gate.at(t, i), width - i);
      Vec up = load_values<DType::kFloat32>(args.up.at(t, i), width - i);
      gate = gate > limit ? limit : gate;  // In this form, NaN stays NaN.
      up = up > limit ? limit : (up < -limit ? -limit : up);
      const Vec inner =
          args.gating.tanh_gelu ? gate * (gate * gate * kGeluCube + kGeluSlope) : gate;
      out.set(i, gate * sigmoid(inner) * up);
    }
  });
}

/// Threads share the columns, since a token may choose an expert twice.
void add_chosen(const AddChosenArgs& args, const Launch& launch) {
  constexpr Index kColumns = 256;
  const Index width = args.rows.shape[1];
  const Index each = args.weights.shape[1];
  const int threads = threads_for(static_cast<double>(8 * args.rows.size()), launch.threads);
  parallel_for(ceil_div(width, kColumns), threads, [&](Index part, int /*thread*/) {
    for (Index row = 0; row < args.rows.shape[0]; ++row) {
      const Index choice = index_at(args.choices, row);
      const Vec weight =
          splat(load_any(args.weights.dtype, args.weights.at(choice / each, choice % each), 1)[0]);
      for (Index i = part * kColumns; i < std::min(width, (part + 1) * kColumns); i += kLanes) {
        std::byte* sums = args.sums.at(choice / each, i);
        const Vec values = load_values<DType::kFloat32>(args.rows.at(row, i), width - i);
        store_values<DType::kFloat32>(
            sums, fma(values, weight, load_values<DType::kFloat32>(sums, width - i)), width - i);
      }
    }
  });
}

}  // namespace

constinit const Kernel<AddNormArgs> kAddNorm{add_norm};
constinit const Kernel<GateRowsArgs> kGateRows{gate_rows};
constinit const Kernel<AddChosenArgs> kAddChosen{add_chosen};

}  // namespace latenta::cpu::LATENTA_ISA
