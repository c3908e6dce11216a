// ldmatrix, mma.m16n8k16 and mma.m16n8k32, after the fragment tables of the PTX manual.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "emulator.hpp"
#include "runtime.hpp"

namespace emulation {
namespace {

std::array<float, 1 << 16> all_float16() noexcept {
  std::array<float, 1 << 16> values{};
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31;
    const int fraction = bits & 1023;
    float size = std::ldexp(static_cast<float>(exponent == 0 ? fraction : 1024 + fraction),
                            std::max(exponent, 1) - 25);
    if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
    values[bits] = bits >> 15 != 0 ? -size : size;
  }
  return values;
}

const std::array kFloat16 = all_float16();

/// Element i of a fragment; the lower half of a register comes first.
template <bool kBFloat16>
float element(const std::uint32_t* registers, int i) {
  const std::uint32_t bits = registers[i / 2] >> (i % 2 * 16) & 0xFFFF;
  return kBFloat16 ? std::bit_cast<float>(bits << 16) : kFloat16[bits];
}

using Floats = float __attribute__((vector_size(32)));
using Words = std::int32_t __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(64)));
using Longs = std::int64_t __attribute__((vector_size(64)));

/// The manual leaves the rounding open. As measured (arXiv 2511.10909), tensor cores add a few
/// products to the sum at a time. They align all of those terms to the largest exponent, keep so
/// many bits after its point, add exactly, and truncate the total to float32.
struct Adder {
  static Adder of_device() { return runtime().device.major < 9 ? Adder{8, 24} : Adder{16, 25}; }

  /// Adds `terms` products to eight sums at once. a(k) and b(k) give eight factors each.
  template <typename A, typename B>
  [[nodiscard]] Floats add(Floats sum, const A& a, const B& b) const {
    const auto power = [](Floats x) { return (Floats)((Words)x & 0x7F800000); };
    Floats largest = power(sum);
    Floats plain = sum;
    for (int k = 0; k < terms; ++k) {
      const Floats own = power(a(k)) * power(b(k));
      largest = own > largest ? own : largest;
      plain += a(k) * b(k);
    }
    // Near the ends of float32's range, and for NaN, the plain sum stands in.
    const Words usual = largest >= 0x1p-100F && largest <= 0x1p100F && plain == plain;
    const Floats unit = (usual ? largest : 1) / static_cast<float>(1 << bits);
    const Floats scale = 1 / unit;
    const auto aligned = [&](Floats x) {
      return __builtin_convertvector(usual ? x * scale : 0, Words);
    };
    Words halves[2] = {aligned(sum), {}};  // Their total may not fit 32 bits.
    for (int k = 0; k < terms; ++k) halves[k % 2] += aligned(a(k) * b(k));
    const Doubles exact =
        __builtin_convertvector(halves[0], Doubles) + __builtin_convertvector(halves[1], Doubles);
    const auto truncated = (Doubles)((Longs)exact & -(std::int64_t{1} << 29));
    return usual ? __builtin_convertvector(truncated, Floats) * unit : plain;
  }

  int terms;
  int bits;
};

template <bool kBFloat16>
void multiply(const Operands& lanes) {
  float a[16][16];
  Floats b[16];
  Floats sums[16];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Mma& own = *static_cast<const Mma*>(lanes[lane]);
    const int group = lane >> 2;
    const int in_group = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = element<kBFloat16>(own.a, i);
    }
    for (int i = 0; i < 4; ++i) {
      b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = element<kBFloat16>(own.b, i);
    }
    for (int i = 0; i < 4; ++i) sums[group + i / 2 * 8][in_group * 2 + i % 2] = own.c[i];
  }
  const Adder adder = Adder::of_device();
  for (int first = 0; first < 16; first += adder.terms) {
    for (int row = 0; row < 16; ++row) {
      sums[row] = adder.add(
          sums[row], [&](int k) { return a[row][first + k] - Floats{}; },
          [&](int k) { return b[first + k]; });
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    Mma& own = *static_cast<Mma*>(lanes[lane]);
    for (int i = 0; i < 4; ++i) own.c[i] = sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace

void multiply_on_tensor_cores(const float* a, const float* b, int depth, int pitch, float* sums) {
  const Adder adder = Adder::of_device();
  Floats sum;
  std::memcpy(&sum, sums, sizeof sum);
  for (int first = 0; first < depth; first += adder.terms) {
    const auto of_b = [&](int k) {
      Floats row{};
      if (first + k < depth) std::memcpy(&row, b + std::ptrdiff_t{first + k} * pitch, sizeof row);
      return row;
    };
    sum = adder.add(
        sum, [&](int k) { return (first + k < depth ? a[first + k] : 0) - Floats{}; }, of_b);
  }
  std::memcpy(sums, &sum, sizeof sum);
}

float widen(std::uint16_t bits, bool bfloat16) {
  const std::uint32_t word = bits;
  return bfloat16 ? element<true>(&word, 0) : element<false>(&word, 0);
}

std::uint16_t narrow(float value, bool bfloat16) {
  if (std::isnan(value)) return 0x7FFF;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (bfloat16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  const std::uint32_t sign = bits >> 16 & 0x8000;
  const float size = std::abs(value);
  if (size >= 65520) return sign | 0x7C00;
  // In steps of the result's last place; a carry runs on into the exponent.
  const int exponent = std::max(static_cast<int>(bits >> 23 & 255) - 127, -14);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + steps);
}

const char* load_matrices(const Operands& lanes) {
  const auto of = [&](int lane) -> LoadMatrices& {
    return *static_cast<LoadMatrices*>(lanes[lane]);
  };
  for (int matrix = 0; matrix < 4; ++matrix) {
    // Threads 0 to 7 give the rows of the first matrix, 8 to 15 those of the second, and so on.
    std::array<std::array<std::uint16_t, 8>, 8> rows{};
    unsigned banks = 0;
    for (int row = 0; row < 8; ++row) {
      const int offset = of(8 * matrix + row).offset;
      if (!is_shared_chunk(offset)) return "ldmatrix has a misaligned or outside row at";
      std::memcpy(rows[row].data(), &place.shared[offset], sizeof rows[row]);
      banks |= 1U << (offset / 16 % 8);
    }
    settings.statistics.bank_conflicts += 8 - std::popcount(banks);
    // Four threads in turn get one row, two elements each.
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto at = [&](int column) -> std::uint32_t {
        return of(lane).transposed ? rows[column][lane / 4] : rows[lane / 4][column];
      };
      of(lane).registers[matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
    }
  }
  return nullptr;
}

const char* mma(const Operands& lanes) {
  ++settings.statistics.mma;
  (static_cast<const Mma*>(lanes[0])->bfloat16 ? multiply<true> : multiply<false>)(lanes);
  return nullptr;
}

const char* mma_int8(const Operands& lanes) {
  ++settings.statistics.mma;
  std::int8_t a[16][32];
  std::int8_t b[8][32];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Mma& own = *static_cast<const Mma*>(lanes[lane]);
    for (int i = 0; i < 4; ++i)
      std::memcpy(&a[lane / 4 + i % 2 * 8][lane % 4 * 4 + i / 2 * 16], &own.a[i], 4);
    for (int i = 0; i < 2; ++i) std::memcpy(&b[lane / 4][lane % 4 * 4 + i * 16], &own.b[i], 4);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    Mma& own = *static_cast<Mma*>(lanes[lane]);
    for (int i = 0; i < 4; ++i) {
      auto sum = std::bit_cast<std::uint32_t>(own.c[i]);
      for (int k = 0; k < 32; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
      own.c[i] = std::bit_cast<float>(sum);
    }
  }
  return nullptr;
}

}  // namespace emulation
