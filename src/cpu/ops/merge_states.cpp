#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/arena.hpp"
#include "cpu/load/prefetch.hpp"
#include "cpu/ops/kernels.hpp"
#include "cpu/simd/vec.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Some heads of one token, in a state or in the result.
struct Rows {
  Rows(const TensorView& tensor, Index token, Index head)
      : first(tensor.at(token, head)),
        stride(tensor.strides[1] * size_of(tensor.dtype)),
        dtype(tensor.dtype) {}

  std::byte* first;
  Index stride;
  DType dtype;
};

struct Shares {
  Shares(Arena& arena, const MergeStatesArgs* args)
      : states(arena.take<Rows>(std::ssize(args->outs))),
        weights(arena.take<float>(std::ssize(args->outs) * kLanes)) {}

  Rows* states;
  float* weights;  ///< [state][row]
};

using MergeScratch = Repeated<Shares, const MergeStatesArgs*>;

/// Marks an empty state among the weights.
constexpr float kNotRead = -1;

constexpr Index kPrefetchBytes = 2048;

struct Totals {
  Vec largest;
  Vec weight;
};

/// Weighs the states of up to kLanes heads, relative to each head's largest LSE.
Totals weigh(const MergeStatesArgs& args, Index token, Range heads, float* weights) {
  const Vec empty = splat(kMinusInfinity);
  Totals totals{empty, Vec{}};
  float* weight = weights;
  for (const TensorView& state : args.lses) {
    const std::byte* first = state.at(token, heads.begin);
    prefetch_line(first + kPrefetchBytes / 8);
    if (heads.size() == kLanes && state.strides[1] == 1) {
      store(weight, load(first));
    } else {
      store(weight, empty);
      for (Index i = 0; i < heads.size(); ++i)
        weight[i] = read<float>(first + i * state.strides[1] * 4);
    }
    const Vec lse = load(weight) == -empty ? empty : load(weight);
    store(weight, lse);
    totals.largest = max(lse, totals.largest);
    weight += kLanes;
  }
  for (float* end = weight; weights < end; weights += kLanes) {
    const Vec lse = load(weights);
    const Vec share = lse == empty ? Vec{} : exp_nonpositive(lse - totals.largest);
    totals.weight += share;
    store(weights, lse == empty ? splat(kNotRead) : share);
  }
  return totals;
}

/// Sums `count` columns in registers: part of one vector, or whole pairs of them. It reads them
/// from all states before it writes, so the result may be one of the states.
template <int kVectors>
[[gnu::always_inline]] inline void sum_columns(std::span<const Rows> states, const float* weights,
                                               Index row, Index first, Index count, float factor,
                                               const Rows& out) {
  std::array<Vec, kVectors> sums{};
  for (const Rows& state : states) {
    const float weight = weights[row];
    weights += kLanes;
    if (weight == kNotRead) continue;
    with_dtype(state.dtype, [&]<DType kType>() __attribute__((always_inline)) {
      const std::byte* source = state.first + row * state.stride + first * size_of(kType);
#pragma GCC unroll 8
      for (Index v = 0; v < kVectors; ++v) {
        const Vec values =
            load_values<kType>(source + v * kLanes * size_of(kType), count - v * kLanes);
        sums[v] = fma(values, splat(weight), sums[v]);
      }
      // Several interleaved streams are more than a hardware prefetcher keeps ahead of.
      for (Index at = 0; at < count * size_of(kType); at += kCacheLine) {
        prefetch_line(source + at + kPrefetchBytes);
      }
    });
  }
  with_dtype(out.dtype, [&]<DType kType>() __attribute__((always_inline)) {
    std::byte* columns = out.first + row * out.stride + first * size_of(kType);
    for (Index at = 0; at < count * size_of(kType); at += kCacheLine)
      prefetch_line(columns + at + kPrefetchBytes);
    if constexpr (kVectors == 1) {
      store_values<kType>(columns, sums[0] * factor, count);
    } else {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; v += 2)
        store_two<kType>(columns + v * kLanes * size_of(kType), sums[v] * factor,
                         sums[v + 1] * factor);
    }
  });
}

void merge_heads(const MergeStatesArgs& args, Index token, Range heads, const Shares& scratch) {
  constexpr Index kWide = Index{8} * kLanes;
  const Index width = args.out.shape[2];
  const Totals totals = weigh(args, token, heads, scratch.weights);
  Vec divisors = totals.weight;
  for (Index row = 0; args.sink && row < heads.size(); ++row)
    divisors[row] += std::exp(read<float>(args.sink->at(heads.begin + row)) - totals.largest[row]);
  const Vec factors = totals.weight == 0 ? splat(1) : 1 / divisors;
  const std::span states(scratch.states, args.outs.size());
  for (std::size_t i = 0; i < states.size(); ++i) states[i] = {args.outs[i], token, heads.begin};
  const Rows out(args.out, token, heads.begin);
  for (Index row = 0; row < heads.size(); ++row) {
    Index at = 0;
    for (; at + kWide <= width; at += kWide)
      sum_columns<8>(states, scratch.weights, row, at, kWide, factors[row], out);
    for (; at < width; at += kLanes) {
      sum_columns<1>(states, scratch.weights, row, at, std::min<Index>(kLanes, width - at),
                     factors[row], out);
    }
  }
  const Rows lse(args.lse, token, heads.begin);
  for (Index row = 0; row < heads.size(); ++row) {
    const float total = totals.weight[row];
    write(lse.first + row * lse.stride,
          total == 0 ? kMinusInfinity : totals.largest[row] + std::log(total));
  }
}

void run(const MergeStatesArgs& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const MergeScratch scratch(arena, launch.threads, &args);
  const Index heads = args.out.shape[1];
  const auto work = static_cast<double>(args.out.size() * std::ssize(args.outs));
  parallel_for(args.out.shape[0], threads_for(work, launch.threads), [&](Index token, int thread) {
    for (Index head = 0; head < heads; head += kLanes) {
      merge_heads(args, token, {head, std::min(head + kLanes, heads)}, scratch[thread]);
    }
  });
}

std::size_t scratch_size(const MergeStatesArgs& args, const Launch& launch) {
  Arena arena;
  const MergeScratch scratch(arena, launch.threads, &args);
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<MergeStatesArgs> kMergeStates{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
