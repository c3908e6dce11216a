#include <array>

#include "core/arena.hpp"
#include "cpu/matmul/format.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Makes the compiler produce `value`, and forget what it knew of it.
void keep(Vec& value) { asm volatile("" : "+m"(value)); }

template <Format kFormat>
double run_multiply_adds(Index rounds) {
  // Enough independent sums for four ports of latency 4, or as many as the registers hold.
  constexpr int kChains = kRegisters == 32 ? 24 : 12;
  Vec seed = splat(0.5F);
  keep(seed);
  const Vec factor = seed;
  std::array<Vec, kChains> sums{};
#pragma GCC unroll 24
  for (Vec& sum : sums) {
    keep(seed);
    sum = seed;
  }
  for (Index round = 0; round < rounds; ++round) {
    // A dot product adds to its third operand; a separate multiply must not be hoisted.
#pragma GCC unroll 24
    for (Vec& sum : sums) {
      sum = kFormat == Format::kFloat
                ? fma(sum, factor, factor)
                : multiply_add<kFormat>(kFormat == Format::kIntegers ? sum : factor, factor, sum);
    }
  }
#pragma GCC unroll 24
  for (const Vec& sum : sums) seed += sum;
  keep(seed);
  return static_cast<double>(rounds * kChains * kLanes * 2 * values_per_word(kFormat));
}

#ifdef LATENTA_AMX
template <Format kFormat>
double run_tiles(Index rounds) {
  using Unit = Tiles<kFormat == Format::kIntegers, 2, 2>;
  constexpr Index kPitch = Index{2} * kLanes;
  const MatrixUnit unit;
  alignas(kCacheLine) std::array<float, kPitch * kPitch> words;
  words.fill(0.3F);
  finish_stores();
  Unit::clear();
  Unit::load_b(words.data(), kPitch);
  const Index turns = ceil_div(rounds, 4);
  for (Index turn = 0; turn < turns; ++turn) Unit::multiply(words.data(), kPitch);
  return static_cast<double>(turns * kPitch * kPitch * kLanes * 2 * values_per_word(kFormat));
}
#endif

double probe_multiply_add(DType dtype, Index rounds) {
#ifdef LATENTA_AMX
  if (dtype == DType::kInt8) return run_tiles<Format::kIntegers>(rounds);
  if (dtype == DType::kBFloat16) return run_tiles<Format::kBFloat16Pair>(rounds);
#endif
  if (dtype == DType::kInt8) return run_multiply_adds<Format::kIntegers>(rounds);
  return format_for(dtype) == Format::kFloat ? run_multiply_adds<Format::kFloat>(rounds)
                                             : run_multiply_adds<kBFloat16Format>(rounds);
}

template <Index kStreams, int kLevel>
void read_streams(const std::byte* data, Index bytes) {
  constexpr Index kLead = 4096;
  const Index length = bytes / kStreams / kCacheLine * kCacheLine;
  Bits seen{};
  for (Index line = 0; line < length; line += kCacheLine) {
#pragma GCC unroll 4
    for (Index stream = 0; stream < kStreams; ++stream) {
      const std::byte* at = data + stream * length + line;
      if (kLevel > 0 && line + kLead < length)
        __builtin_prefetch(at + kLead, 0, kLevel == 1 ? 3 : 2);
      seen |= load<Bits>(at);  // One load brings the whole line.
    }
  }
  Vec all = from_bits(seen);
  keep(all);
}

void probe_read(const std::byte* data, Index bytes, int streams, int level) {
  constexpr std::array kOne{read_streams<1, 0>, read_streams<1, 1>, read_streams<1, 2>};
  constexpr std::array kFour{read_streams<4, 0>, read_streams<4, 1>, read_streams<4, 2>};
  (streams == 1 ? kOne : kFour).at(level)(data, bytes);
}

}  // namespace

constinit const Probes kProbes{probe_multiply_add, probe_read};

}  // namespace latenta::cpu::LATENTA_ISA
