// Rotary position embedding: a pair (a, b) becomes (a cos - b sin, b cos + a sin).
#pragma once

#include <array>
#include <utility>

#include "cpu/matmul/format.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// One token's angles for some of a row's frequencies, and the rotation of rows of kType by them.
/// bfloat16 is taken as the even and the odd channels of whole words, which needs no shuffle.
template <DType kType>
class Rotation {
 public:
  /// Floats that `cos` and `sin` each need.
  static constexpr Index room_for(Index frequencies) { return round_up(frequencies, kRun); }

  /// `cos` and `sin` hold a value for each of `frequencies`, out of the row's `pairs`. They are
  /// rearranged in place.
  Rotation(bool adjacent, Index pairs, Range frequencies, float* cos, float* sin)
      : adjacent_(adjacent), pairs_(pairs), frequencies_(frequencies), cos_(cos), sin_(sin) {
    for (float* angles : {cos, sin}) {
      for (Index i = 0; i < frequencies.size(); i += kRun) {
        Two two{plain(load(angles + i)),
                i + kLanes < frequencies.size() ? plain(load(angles + i + kLanes)) : Vec{}};
        if (!adjacent && kInWords) two = unzip(two);
        store(angles + i, two[0]);
        store(angles + i + kLanes, two[1]);
      }
    }
  }

  /// In place, with one rounding.
  [[gnu::always_inline]] void apply(std::byte* row) const {
    if (adjacent_) {
      std::byte* channels = row + 2 * frequencies_.begin * kSize;
      in_runs(2 * frequencies_.size(), [&](Index i, Index left) __attribute__((always_inline)) {
        Two two = load_run(channels + i * kSize, left);
        if constexpr (!kInWords) two = unzip(two);
        turn(two[0], two[1], i / 2);
        store_run(channels + i * kSize, kInWords ? two : zip(two), left);
      });
      return;
    }
    std::byte* firsts = row + frequencies_.begin * kSize;
    std::byte* seconds = firsts + pairs_ * kSize;
    in_runs(frequencies_.size(), [&](Index i, Index left) __attribute__((always_inline)) {
      Two a = load_run(firsts + i * kSize, left);
      Two b = load_run(seconds + i * kSize, left);
      turn(a[0], b[0], i);
      turn(a[1], b[1], i + kLanes);
      store_run(firsts + i * kSize, a, left);
      store_run(seconds + i * kSize, b, left);
    });
  }

 private:
  using Two = std::array<Vec, 2>;
  using Lanes = std::make_integer_sequence<int, kLanes>;
  static constexpr Index kRun = Index{2} * kLanes;
  static constexpr Index kSize = size_of(kType);
  /// Whether a run is loaded as its even and its odd channels, rather than as its two halves.
  static constexpr bool kInWords = kType == DType::kBFloat16;

  /// Results take their NaNs from these and from the row, so rounding one then leaves it a NaN.
  static Vec plain(Vec angles) {
    return angles >= splat(kMinusInfinity) ? angles
                                           : splat(std::numeric_limits<float>::quiet_NaN());
  }

  static Two unzip(Two two) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return Two{__builtin_shufflevector(two[0], two[1], (2 * kLane)...),
                 __builtin_shufflevector(two[0], two[1], (2 * kLane + 1)...)};
    }(Lanes());
  }

  static Two zip(Two two) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return Two{
          __builtin_shufflevector(two[0], two[1], (kLane / 2 + kLane % 2 * kLanes)...),
          __builtin_shufflevector(two[0], two[1], ((kLanes + kLane) / 2 + kLane % 2 * kLanes)...)};
    }(Lanes());
  }

  [[gnu::always_inline]] static Two load_run(const std::byte* source, Index left) {
    if constexpr (kInWords) {
      const Vec words = in_register(load_first<Vec>(source, left * kSize));
      return {first_of_pair(words), second_of_pair(words)};
    } else {
      return {load_values<kType>(source, left),
              left > kLanes ? load_values<kType>(source + kLanes * kSize, left - kLanes) : Vec{}};
    }
  }

  [[gnu::always_inline]] static void store_run(std::byte* target, Two two, Index left) {
    if constexpr (kInWords) {
      store_first(target, round_to_pair(two[0], two[1]), left * kSize);
    } else {
      store_values<kType>(target, two[0], left);
      if (left > kLanes) store_values<kType>(target + kLanes * kSize, two[1], left - kLanes);
    }
  }

  [[gnu::always_inline]] void turn(Vec& a, Vec& b, Index at) const {
    const Vec cos = in_register(load(cos_ + at));
    const Vec sin = in_register(load(sin_ + at));
    const Vec first = fma(-b, sin, a * cos);
    b = fma(a, sin, b * cos);
    a = first;
  }

  /// Whole runs and half runs get a constant count, which spares them a copy of unknown length.
  template <typename Body>
  [[gnu::always_inline]] static void in_runs(Index count, const Body& body) {
    Index i = 0;
    for (; i + kRun <= count; i += kRun) body(i, kRun);
    if (count - i == kLanes) {
      body(i, kLanes);
    } else if (i < count) {
      body(i, count - i);
    }
  }

  bool adjacent_;
  Index pairs_;
  Range frequencies_;
  const float* cos_;
  const float* sin_;
};

}  // namespace latenta::cpu::LATENTA_ISA
