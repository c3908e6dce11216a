// src/cuda/ptx.cuh for the host, which documents these functions.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "emulator.hpp"
#include "latenta/tensor.hpp"

#define LATENTA_DEVICE inline

// For functions that touch only registers, and that the sanitizers would slow several times.
#define UNCHECKED [[gnu::no_sanitize("address", "undefined")]]

namespace latenta::cuda {

using emulation::Site;

inline std::byte* shared_memory() { return emulation::place.shared.data(); }

inline std::uint32_t shared_address(int offset) { return emulation::kFirstShared + offset; }

inline void sync_block(Site site = Site::here()) { emulation::barrier(site); }

inline void sync_warp(Site site = Site::here()) {
  if (emulation::is_broken("warp barrier", site)) return;
  emulation::warp_wide([](const emulation::Operands&) -> const char* { return nullptr; }, nullptr,
                       site);
}

template <typename T>
T shuffle(T value, int lane, Site site = Site::here()) {
  struct Shuffle {
    T value;
    int lane;
    T result;
  } own{value, lane, {}};
  const auto exchange = [](const emulation::Operands& lanes) -> const char* {
    for (void* operands : lanes) {
      Shuffle& each = *static_cast<Shuffle*>(operands);
      if (each.lane < 0 || each.lane >= emulation::kLanes) return "a shuffle names no lane at";
      each.result = static_cast<Shuffle*>(lanes[each.lane])->value;
    }
    return nullptr;
  };
  emulation::warp_wide(exchange, &own, site);
  return own.result;
}

template <typename T>
T shuffle_xor(T value, int mask, Site site = Site::here()) {
  return shuffle(value, static_cast<int>(emulation::place.thread.x % emulation::kLanes) ^ mask,
                 site);
}

inline unsigned lanes_where(bool holds, Site site = Site::here()) {
  unsigned own = holds ? 1 : 0;
  const auto vote = [](const emulation::Operands& lanes) -> const char* {
    unsigned all = 0;
    for (int lane = 0; lane < emulation::kLanes; ++lane)
      all |= *static_cast<unsigned*>(lanes[lane]) << lane;
    for (void* each : lanes) *static_cast<unsigned*>(each) = all;
    return nullptr;
  };
  emulation::warp_wide(vote, &own, site);
  return own;
}

inline int count_bits(unsigned bits) { return __builtin_popcount(bits); }
inline int count_lanes(bool holds, Site site = Site::here()) {
  return count_bits(lanes_where(holds, site));
}

inline unsigned fetch_and_increment(unsigned* counter) { return (*counter)++; }

template <std::size_t kBytes>
void copy_bytes_async(int offset, const std::byte* source, bool real, Site site) {
  emulation::Chunk bytes{};
  if (reinterpret_cast<std::uintptr_t>(source) % kBytes != 0) {
    emulation::fail("cp.async has a misaligned source at", site);
  }
  if (real) {
    std::memcpy(bytes.data(), source, kBytes);
    emulation::settings.statistics.copied_bytes += kBytes;
  }
  emulation::start_copy(offset, bytes, kBytes, site);
}

inline void copy_async(int offset, const std::byte* source, bool real, Site site = Site::here()) {
  copy_bytes_async<sizeof(emulation::Chunk)>(offset, source, real, site);
}

template <int kBytes = 4>
void copy_word_async(int offset, const std::byte* source, bool real, Site site = Site::here()) {
  copy_bytes_async<kBytes>(offset, source, real, site);
}

inline void commit_copies() { emulation::commit_copies(); }

template <int kPending>
void wait_for_copies(Site site = Site::here()) {
  emulation::wait_for_copies(kPending, site);
}

struct alignas(16) Fragment {
  std::uint32_t pairs[4];
};

template <bool kTransposed>
UNCHECKED Fragment load_matrices(int offset, Site site = Site::here()) {
  emulation::LoadMatrices own{offset, kTransposed, {}};
  emulation::warp_wide(emulation::load_matrices, &own, site);
  const auto& r = own.registers;
  if (emulation::is_broken("ldmatrix", site)) return {{r[0], r[2], r[1], r[3]}};
  return {{r[0], r[1], r[2], r[3]}};
}

template <DType kType>
UNCHECKED void mma(float (&sums)[4], const Fragment& a, std::uint32_t b0, std::uint32_t b1,
                   Site site = Site::here()) {
  const int slip = emulation::is_broken("mma", site) ? 1 : 0;
  emulation::Mma own{kType == DType::kBFloat16,
                     {a.pairs[0], a.pairs[1 + slip], a.pairs[2 - slip], a.pairs[3]},
                     {b0, b1},
                     {sums[0], sums[1], sums[2], sums[3]}};
  emulation::warp_wide(kType == DType::kInt8 ? emulation::mma_int8 : emulation::mma, &own, site);
  for (int i = 0; i < 4; ++i) sums[i] = own.c[i];
}

template <DType kType>
std::uint32_t round_pair(float first, float second) {
  constexpr bool kBFloat16 = kType == DType::kBFloat16;
  return emulation::narrow(first, kBFloat16) | std::uint32_t{emulation::narrow(second, kBFloat16)}
                                                   << 16;
}

template <DType kType>
float widen(std::uint16_t bits) {
  return emulation::widen(bits, kType == DType::kBFloat16);
}

/// The kernels use it only where float32 holds the exact result, so it is not rounded twice.
template <DType kType>
UNCHECKED std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  const auto half = [&](int shift) {
    return std::fma(widen<kType>(a >> shift), widen<kType>(b >> shift), widen<kType>(c >> shift));
  };
  return round_pair<kType>(half(0), half(16));
}

UNCHECKED inline std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high,
                                          std::uint32_t places) {
  std::uint32_t word = 0;
  for (int i = 0; i < 4; ++i, places >>= 4) {
    const std::uint32_t byte = ((places & 4) != 0 ? high : low) >> (places & 3) * 8 & 0xFF;
    word |= ((places & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return word;
}

inline float fast_exp2(float x) {
  const float power = std::exp2(x);
  return power < std::numeric_limits<float>::min() ? 0 : power;
}

}  // namespace latenta::cuda
