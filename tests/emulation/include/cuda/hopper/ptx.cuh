// src/cuda/hopper/ptx.cuh for the host, which documents these functions.
#pragma once

#include "bulk_copies.hpp"
#include "cuda/hopper/tensor_map.hpp"
#include "cuda/ptx.cuh"
#include "warpgroups.hpp"

namespace latenta::cuda {

inline void publish_to_tensor_cores(Site site = Site::here()) {
  if (!emulation::is_broken("proxy fence", site)) emulation::publish();
}

inline void fence_products(Site site = Site::here()) {
  if (!emulation::is_broken("fence", site)) emulation::warp_wide(emulation::fence, nullptr, site);
}

inline void commit_products(Site site = Site::here()) {
  if (!emulation::is_broken("commit", site)) emulation::warp_wide(emulation::commit, nullptr, site);
}

template <int kPending>
void wait_for_products(Site site = Site::here()) {
  int pending = kPending;
  if (!emulation::is_broken("wait", site)) emulation::warp_wide(emulation::wait, &pending, site);
}

inline void create_arrivals(int offset, int count, Site site = Site::here()) {
  emulation::create_arrivals(offset, count, site);
}

inline void arrive_and_announce(int offset, int bytes, Site site = Site::here()) {
  if (!emulation::is_broken("arrival", site)) emulation::arrive_and_announce(offset, bytes, site);
}

inline void copy_box(int target, const TensorMap& map, int page, int row, int arrivals,
                     Site site = Site::here()) {
  emulation::copy_box(target, &map, {0, row, 0, page}, arrivals, site);
}

inline void wait_for_arrivals(int offset, unsigned parity, Site site = Site::here()) {
  emulation::wait_for_arrivals(offset, parity, site);
}

template <typename Registers>
void pin(Registers& /*registers*/) {}

template <DType kType>
void start_product(emulation::Wgmma own, Site site) {
  own.bfloat16 = kType == DType::kBFloat16;
  emulation::warp_wide(emulation::wgmma, &own, site);
}

template <DType kType>
void start_scores(float (&sums)[2][2][4], std::uint64_t a, std::uint64_t b, bool adds,
                  Site site = Site::here()) {
  start_product<kType>({.sums = sums[0][0], .columns = 32, .a = a, .b = b, .adds = adds}, site);
}

template <DType kType>
void start_scores(float (&sums)[2][2][4], const Fragment& a, std::uint64_t b, bool adds,
                  Site site = Site::here()) {
  start_product<kType>({.sums = sums[0][0], .columns = 32, .held = a.pairs, .b = b, .adds = adds},
                       site);
}

template <DType kType, int kSteps>
void start_values(float (&sums)[kSteps][2][4], int first, const Fragment& a, std::uint64_t b,
                  Site site = Site::here()) {
  start_product<kType>(
      {.sums = sums[first][0], .columns = 128, .held = a.pairs, .b = b, .transposed = true}, site);
}

}  // namespace latenta::cuda
