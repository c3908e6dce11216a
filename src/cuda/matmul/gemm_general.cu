// A product without tensor cores: for float32, and for any width and alignment.
#include "cuda/matmul/gemm.cuh"

namespace latenta::cuda {
namespace {

constexpr int kRows = 32;
constexpr int kColumns = 64;
constexpr int kDepth = 32;
constexpr int kThreads = kRows * kColumns / 16;  ///< Each has 4 x 4 sums
constexpr int kPitch = kColumns + 4;

struct Shared {
  float sums[kRows][kPitch];
  float a[kDepth][kRows + 4];
  float b[kDepth][kPitch];
};

/// A warp reads a row's stretch, and finds the scale of each of its groups in turn.
LATENTA_DEVICE float rounded_in_groups(const TiledGemm& gemm, int token, int head, int first,
                                       float value) {
  float scale = 1;
  for (int k = first; k < first + kDepth; k = (k / gemm.a_group + 1) * gemm.a_group) {
    const float of_group = gemm.group_scale<kWarp>(token, head, k);
    if (first + lane_id() >= k) scale = of_group;
  }
  return first + lane_id() < gemm.depth ? round_to(gemm.grid, value / scale) * scale : 0;
}

LATENTA_DEVICE float load_any(DType dtype, const std::byte* address) {
  return size_of(dtype) == 1 ? load_byte(dtype, address) : load_value(dtype, address, 0);
}

/// Neighbouring threads read along each operand's dense axis. Zeros fill the edges.
LATENTA_DEVICE void load_tiles(const TiledGemm& gemm, TilePlace place, int first, Shared& shared) {
  static_assert(kDepth == kWarp);
#pragma unroll 4
  for (int i = thread_id(); i < kRows * kDepth; i += kThreads) {
    const int token = place.token + i / kDepth;
    const int k = first + i % kDepth;
    const bool real = token < gemm.tokens && k < gemm.depth;
    const float value = real ? load_any(gemm.a.dtype, gemm.a.at(token, place.head, k)) : 0;
    shared.a[i % kDepth][i / kDepth] =
        gemm.a_group > 0 ? rounded_in_groups(gemm, token, place.head, first, value) : value;
  }
#pragma unroll 4
  for (int i = thread_id(); i < kColumns * kDepth; i += kThreads) {
    const int k = gemm.dense_along_k ? i % kDepth : i / kColumns;
    const int n = gemm.dense_along_k ? i / kDepth : i % kColumns;
    float value = 0;
    if (first + k < gemm.depth && place.column + n < gemm.columns) {
      value = load_any(gemm.b.dtype, gemm.b.at(place.head, first + k, place.column + n));
      if (gemm.b_scales.grid.present)
        value *= gemm.b_scales.of(place.head, first + k, place.column + n);
    }
    shared.b[k][n] = value;
  }
}

template <bool kIntegers>
__global__ void __launch_bounds__(kThreads, 4)
    general_gemm_kernel(const __grid_constant__ TiledGemm gemm) {
  Shared& shared = *shared_at<Shared>(0);
  const TilePlace place = gemm.place_of<kRows, kColumns>(static_cast<int>(blockIdx.x));
  const int row = thread_id() / (kColumns / 4) * 4;
  const int column = thread_id() % (kColumns / 4) * 4;
  float sums[16] = {};
  for (int first = 0; first < gemm.depth; first += kDepth) {
    load_tiles(gemm, place, first, shared);
    sync_block();
    if (place.token + row < gemm.tokens) {
      // A short sum of its own for each stretch keeps rounding errors from growing with the depth.
      float more[16] = {};
#pragma unroll 8
      for (int k = 0; k < kDepth; ++k) {
        const Floats<4> a = *reinterpret_cast<const Floats<4>*>(&shared.a[k][row]);
        const Floats<4> b = *reinterpret_cast<const Floats<4>*>(&shared.b[k][column]);
#pragma unroll
        for (int i = 0; i < 16; ++i) more[i] = fmaf(a.at[i / 4], b.at[i % 4], more[i]);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        // So few products of int8 sum exactly in a float.
        sums[i] =
            kIntegers ? from_bits(bits_of(sums[i]) + static_cast<int>(more[i])) : sums[i] + more[i];
      }
    }
    sync_block();
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) shared.sums[row + i / 4][column + i % 4] = sums[i];
  sync_block();
  gemm.store_tile<kRows, kColumns, kPitch, 1, kThreads, kIntegers>(place);
}

}  // namespace

void run_general(const Gpu& gpu, const Gemm& gemm) {
  static_assert(sizeof(Shared) <= kSharedWithoutAsking);
  const TiledGemm tiled(gemm, kRows, kColumns);
  gpu.run(gemm.integers ? general_gemm_kernel<true> : general_gemm_kernel<false>,
          {tiled.blocks, kThreads, sizeof(Shared)}, tiled);
}

}  // namespace latenta::cuda
