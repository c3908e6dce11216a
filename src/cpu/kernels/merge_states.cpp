#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/arena.hpp"
#include "cpu/blocks/prefetch.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/vec.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// A state's share in one row of the result.
struct Term {
  const std::byte* row;
  float weight;
  DType dtype;
};

struct Shares {
  Shares(Arena& arena, const MergeStatesArgs* args)
      : terms(arena.take<Term>(std::ssize(args->outs))),
        weights(arena.take<float>(std::ssize(args->outs) * kLanes)) {}

  Term* terms;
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

/// Sums `count` columns, at most kVectors * kLanes, in registers. It reads them from all states
/// before it writes, so the result may be one of the states.
template <int kVectors>
[[gnu::always_inline]] inline void sum_columns(std::span<const Term> terms, Index first,
                                               Index count, float factor, DType dtype,
                                               std::byte* target) {
  std::array<Vec, kVectors> sums{};
  for (const Term& term : terms) {
    with_dtype(term.dtype, [&]<DType kType>() __attribute__((always_inline)) {
      const std::byte* source = term.row + first * size_of(kType);
#pragma GCC unroll 8
      for (Index v = 0; v < kVectors; ++v) {
        const Vec values =
            load_values<kType>(source + v * kLanes * size_of(kType), count - v * kLanes);
        sums[v] = fma(values, splat(term.weight), sums[v]);
      }
      // Several interleaved streams are more than a hardware prefetcher keeps ahead of.
      for (Index at = 0; at < count * size_of(kType); at += kCacheLine) {
        prefetch_line(source + at + kPrefetchBytes);
      }
    });
  }
  with_dtype(dtype, [&]<DType kType>() __attribute__((always_inline)) {
    for (Index at = 0; at < count * size_of(kType); at += kCacheLine)
      prefetch_line(target + first * size_of(kType) + at + kPrefetchBytes);
#pragma GCC unroll 8
    for (Index v = 0; v < kVectors; ++v) {
      store_values<kType>(target + (first + v * kLanes) * size_of(kType), sums[v] * factor,
                          count - v * kLanes);
    }
  });
}

void merge_heads(const MergeStatesArgs& args, Index token, Range heads, const Shares& scratch) {
  constexpr Index kWide = Index{8} * kLanes;
  const Index width = args.out.shape[2];
  const DType dtype = args.out.dtype;
  const Totals totals = weigh(args, token, heads, scratch.weights);
  const Vec factors = totals.weight == 0 ? splat(1) : 1 / totals.weight;
  for (Index i = 0; i < heads.size(); ++i) {
    const Index head = heads.begin + i;
    Term* end = scratch.terms;
    const float* weight = scratch.weights + i;
    for (const TensorView& state : args.outs) {
      if (*weight != kNotRead) *end++ = {state.at(token, head), *weight, state.dtype};
      weight += kLanes;
    }
    const std::span<const Term> terms(scratch.terms, end);
    std::byte* target = args.out.at(token, head);
    Index at = 0;
    for (; at + kWide <= width; at += kWide)
      sum_columns<8>(terms, at, kWide, factors[i], dtype, target);
    for (; at < width; at += kLanes) {
      sum_columns<1>(terms, at, std::min<Index>(kLanes, width - at), factors[i], dtype, target);
    }
    const float total = totals.weight[i];
    write(args.lse.at(token, head),
          total == 0 ? kMinusInfinity : totals.largest[i] + std::log(total));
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
