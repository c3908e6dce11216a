// The PTX that only sm_90a has. The tests replace this header too.
//
// Four warps that start at a multiple of four are a warpgroup, and call these together. A product
// is asynchronous: until `wait_for_products` has covered it, nothing else may touch its sums, or
// change its operands. That wait depends on no other warpgroup, so it cannot hang.
#pragma once

#include "cuda/hopper/tensor_map.hpp"
#include "cuda/ptx.cuh"

namespace latenta::cuda {

/// Makes this thread's writes to shared memory visible to products that start after the next
/// barrier.
LATENTA_DEVICE void publish_to_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Comes between other instructions' use of registers and the products that take them.
LATENTA_DEVICE void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Makes the products since the last commit a group.
LATENTA_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all groups but the last kPending.
template <int kPending>
LATENTA_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// An arrival barrier takes 8 bytes of shared memory. Its phase ends when all arrivals have been
// made, and all the bytes that they announced have been copied.

/// One thread calls it, before a barrier of the block.
LATENTA_DEVICE void create_arrivals(int offset, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(
                   shared_address(offset)),
               "r"(count)
               : "memory");
}

LATENTA_DEVICE void arrive_and_announce(int offset, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(offset)),
      "r"(bytes)
      : "memory");
}

/// Starts a copy of kBoxRows rows to `target`, which starts an atom. `map` is a kernel's parameter.
LATENTA_DEVICE void copy_box(int target, const TensorMap& map, int page, int row, int arrivals) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %2, %4}], [%5];" ::"r"(shared_address(target)),
      "l"(&map), "r"(0), "r"(row), "r"(page), "r"(shared_address(arrivals))
      : "memory");
}

/// Waits for the end of the phase with this parity; products may then read what was copied. If that
/// takes both 4,096 looks and two seconds, the launch ends with an error.
LATENTA_DEVICE void wait_for_arrivals(int offset, unsigned parity) {
  asm volatile(
      "{ .reg .pred over, late; .reg .u32 looks; .reg .u64 start, now;"
      "  mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
      "  @over bra DONE;"
      "  mov.u32 looks, 0;"
      "  mov.u64 start, %%globaltimer;"
      "LOOK:"
      "  mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
      "  @over bra DONE;"
      "  add.u32 looks, looks, 1;"
      "  mov.u64 now, %%globaltimer;"
      "  sub.u64 now, now, start;"
      "  setp.gt.u32 late, looks, 4096;"
      "  setp.gt.and.u64 late, now, 2000000000, late;"
      "  @!late bra LOOK;"
      "  trap;"
      "DONE: }" ::"r"(shared_address(offset)),
      "r"(parity)
      : "memory");
}

/// Keeps the compiler from moving a use of these registers across the fence or the wait beside it.
template <int kSteps>
LATENTA_DEVICE void pin(float (&sums)[kSteps][2][4]) {
#pragma unroll
  for (int i = 0; i < 8 * kSteps; ++i)
    asm volatile("" : "+f"(sums[i / 8][i / 4 % 2][i % 4])::"memory");
}

LATENTA_DEVICE void pin(Fragment& fragment) {
#pragma unroll
  for (std::uint32_t& pair : fragment.pairs) asm volatile("" : "+r"(pair)::"memory");
}

// clang-format off
#define LATENTA_FOUR(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])
#define LATENTA_SIXTEEN(d, i) \
  LATENTA_FOUR((d)[i][0]), LATENTA_FOUR((d)[i][1]), \
  LATENTA_FOUR((d)[(i) + 1][0]), LATENTA_FOUR((d)[(i) + 1][1])
#define LATENTA_FRAGMENT(a) "r"((a).pairs[0]), "r"((a).pairs[1]), "r"((a).pairs[2]), "r"((a).pairs[3])
#define LATENTA_FIRST_SUMS "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define LATENTA_WGMMA(adds, columns, operands, ...)                                       \
  if constexpr (kType == DType::kBFloat16) {                                              \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;"                      \
                 "  wgmma.mma_async.sync.aligned.m64n" columns "k16.f32.bf16.bf16 "       \
                 operands "; }" __VA_ARGS__);                                             \
  } else {                                                                                \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;"                      \
                 "  wgmma.mma_async.sync.aligned.m64n" columns "k16.f32.f16.f16 "         \
                 operands "; }" __VA_ARGS__);                                             \
  }

/// Starts sums [64, 32] = a [64, 16] . b [32, 16]^T, and adds the old sums if `adds`. Each warp has
/// 16 rows, in the lanes that `mma` uses. `a` and `b` are from `Descriptor::along_rows`.
template <DType kType>
LATENTA_DEVICE void start_scores(float (&sums)[2][2][4], std::uint64_t a, std::uint64_t b, bool adds) {
  LATENTA_WGMMA("%18", "32", "{" LATENTA_FIRST_SUMS "}, %16, %17, adds, 1, 1, 0, 0",
                : LATENTA_SIXTEEN(sums, 0) : "l"(a), "l"(b), "r"(adds ? 1 : 0))
}

/// Does the same with `a` in registers.
template <DType kType>
LATENTA_DEVICE void start_scores(float (&sums)[2][2][4], const Fragment& a, std::uint64_t b, bool adds) {
  LATENTA_WGMMA("%21", "32", "{" LATENTA_FIRST_SUMS "}, {%16, %17, %18, %19}, %20, adds, 1, 1, 0",
                : LATENTA_SIXTEEN(sums, 0) : LATENTA_FRAGMENT(a), "l"(b), "r"(adds ? 1 : 0))
}

/// Starts sums [64, 128] += a [64, 16] . b [16, 128], on the eight steps of `sums` from `first` on.
/// `b` is from `Descriptor::down_columns`.
template <DType kType, int kSteps>
LATENTA_DEVICE void start_values(float (&sums)[kSteps][2][4], int first, const Fragment& a, std::uint64_t b) {
  LATENTA_WGMMA("%69", "128",
                "{" LATENTA_FIRST_SUMS ", "
                "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
                "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
                "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
                "{%64, %65, %66, %67}, %68, adds, 1, 1, 1",
                : LATENTA_SIXTEEN(sums, first), LATENTA_SIXTEEN(sums, first + 2),
                  LATENTA_SIXTEEN(sums, first + 4), LATENTA_SIXTEEN(sums, first + 6)
                : LATENTA_FRAGMENT(a), "l"(b), "r"(1))
}
// clang-format on

}  // namespace latenta::cuda
