// ldmatrix, mma.m16n8k16 and mma.m16n8k32, after the fragment tables of the PTX manual.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "emulator.hpp"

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

/// The manual leaves the rounding open; tensor cores have been measured to truncate.
float towards_zero(double exact) {
  constexpr std::uint64_t kDropped = (1 << 29) - 1;
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<std::uint64_t>(exact) & ~kDropped));
}

template <bool kBFloat16>
void multiply(const Operands& lanes) {
  using Row = float __attribute__((vector_size(32)));
  float a[16][16];
  float b[16][8];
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
  }
  Row product[16] = {};
  for (int k = 0; k < 16; ++k) {
    Row of_b;
    std::memcpy(&of_b, b[k], sizeof of_b);
    for (int row = 0; row < 16; ++row) product[row] += a[row][k] * of_b;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    Mma& own = *static_cast<Mma*>(lanes[lane]);
    for (int i = 0; i < 4; ++i) {
      const float more = product[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
      own.c[i] = towards_zero(double{own.c[i]} + more);
    }
  }
}

}  // namespace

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
