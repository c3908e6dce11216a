// Compares the Hopper kernel's layouts and descriptors with those that CuTe derives, on the host.
#include <cuda.h>

#include <cstdio>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
#include <cute/tensor.hpp>

#include "cuda/hopper/layouts.hpp"
#include "cuda/hopper/tensor_map.hpp"

static_assert(sizeof(latenta::cuda::TensorMap) == sizeof(CUtensorMap) &&
              alignof(latenta::cuda::TensorMap) >= alignof(CUtensorMap));
static_assert(latenta::cuda::kMapOfUInt16 == CU_TENSOR_MAP_DATA_TYPE_UINT16 &&
              latenta::cuda::kMapSwizzleOf128 == CU_TENSOR_MAP_SWIZZLE_128B &&
              latenta::cuda::kMapPromotionOf128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B &&
              CU_TENSOR_MAP_INTERLEAVE_NONE == 0 && CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE == 0);

namespace {

using latenta::cuda::Descriptor;
using latenta::cuda::offset_in_atoms;
using Value = cute::bfloat16_t;
namespace gmma = cute::SM90::GMMA;

int compared = 0;
int wrong = 0;

void expect(bool holds, const char* what) {
  ++compared;
  if (!holds && wrong++ < 10) std::printf("wrong: %s\n", what);
}

alignas(1024) Value memory[64 * 576];

template <typename Tensor>
int offset_of(const Tensor& tensor, int i, int j) {
  return static_cast<int>(2 * (&tensor(i, j) - memory));
}

/// On the host, CuTe leaves a descriptor's address zero. It is that of the matrix's first value.
template <gmma::Major kMajor, typename Matrix>
std::uint64_t descriptor_of(const Matrix& matrix) {
  constexpr int kAddress = 0x30000;
  return gmma::make_gmma_desc<kMajor>(matrix).desc_ | (kAddress + offset_of(matrix, 0, 0)) / 16;
}

template <int kRows, int kWidth>
void compare_tile() {
  using cute::Int;
  constexpr int kPitch = 2 * kWidth;
  const auto start = cute::make_smem_ptr(memory);
  const auto rows = cute::make_tensor(
      start, cute::tile_to_shape(gmma::Layout_K_SW128_Atom<Value>{},
                                 cute::Shape<Int<kRows>, Int<kWidth>>{}, cute::LayoutRight{}));
  const auto columns = cute::make_tensor(
      start, cute::tile_to_shape(gmma::Layout_MN_SW128_Atom<Value>{},
                                 cute::Shape<Int<kWidth>, Int<kRows>>{}, cute::LayoutLeft{}));
  for (int row = 0; row < kRows; ++row) {
    for (int channel = 0; channel < kWidth; ++channel) {
      const int own = offset_in_atoms(kPitch, row, channel / 8) + channel % 8 * 2;
      expect(own == offset_of(rows, row, channel), "a place among keys");
      expect(own == offset_of(columns, channel, row), "a place among values");
    }
  }
  for (int step = 0; step < kWidth / 16; ++step) {
    const auto matrix =
        cute::local_tile(rows, cute::Shape<Int<kRows>, Int<16>>{}, cute::make_coord(0, step));
    expect(Descriptor::along_rows(0x30000, kPitch).at(0, 16 * step) ==
               descriptor_of<gmma::Major::K>(matrix),
           "a descriptor along rows");
  }
  for (int block = 0; block < kWidth / 128; ++block) {
    for (int step = 0; step < kRows / 16; ++step) {
      const auto matrix = cute::local_tile(columns, cute::Shape<Int<128>, Int<16>>{},
                                           cute::make_coord(block, step));
      expect(Descriptor::down_columns(0x30000, kPitch).at(16 * step, 128 * block) ==
                 descriptor_of<gmma::Major::MN>(matrix),
             "a descriptor down columns");
    }
  }
}

/// The kernel takes sums, and an A in registers, to lie in each warp's lanes as those of `mma` do.
template <typename Layout>
void compare_fragments(Layout layout) {
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < cute::size<1>(layout); ++i) {
      const int row = thread / 32 * 16 + i / 2 % 2 * 8 + thread % 32 / 4;
      const int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
      expect(layout(thread, i) == row + 64 * column, "a register's place");
    }
  }
}

}  // namespace

int main() {
  compare_tile<32, 576>();
  compare_tile<64, 512>();
  compare_fragments(gmma::ALayout_64x16{});
  compare_fragments(gmma::CLayout_64x32{});
  compare_fragments(gmma::CLayout_64x128{});
  std::printf("%d of %d differ\n", wrong, compared);
  return wrong == 0 ? 0 : 1;
}
