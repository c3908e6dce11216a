#include "core/instruction_sets.hpp"

#include <array>
#include <cstdio>

#include "samples/self_check.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace latenta {

// One table for each build of src/cpu/kernels.
// clang-format off
namespace cpu::portable { extern const KernelTable kTable; }
namespace cpu::avx2 { extern const KernelTable kTable; }
namespace cpu::avx512 { extern const KernelTable kTable; }
namespace cpu::avx512_vnni { extern const KernelTable kTable; }
namespace cpu::avx512_bf16 { extern const KernelTable kTable; }
namespace cpu::amx { extern const KernelTable kTable; }
namespace cpu::neon { extern const KernelTable kTable; }
namespace cpu::neon_bf16 { extern const KernelTable kTable; }
// clang-format on

namespace {

bool always() { return true; }

#ifdef __x86_64__
/// Registers a to d.
std::array<unsigned, 4> cpuid(unsigned leaf) {
  std::array<unsigned, 4> id{};
  __get_cpuid_count(leaf, 0, id.data(), &id[1], &id[2], &id[3]);
  return id;
}

// __builtin_cpu_supports also checks that the operating system saves the wide registers.
bool has_avx2() {
  return (cpuid(1)[2] & bit_F16C) != 0 && __builtin_cpu_supports("avx2") &&
         __builtin_cpu_supports("fma");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

bool has_avx512_bf16() { return has_avx512_vnni() && __builtin_cpu_supports("avx512bf16"); }

/// Linux saves the tiles only of a process that has asked for them.
[[maybe_unused]] bool has_amx() {
  constexpr unsigned kBFloat16TilesAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return has_avx512_bf16() && (cpuid(7)[3] & kBFloat16TilesAndInt8) == kBFloat16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__aarch64__)
bool has_neon() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

[[maybe_unused]] bool has_neon_bf16() {
  constexpr unsigned kBFloat16 = 1U << 14;
  return has_neon() && (getauxval(AT_HWCAP2) & kBFloat16) != 0;
}
#endif

// The build defines each of its sets' macros as a function above; `always`, for a modelled set.
constexpr std::array kCandidates{
#ifdef LATENTA_HAS_AMX
    Candidate{&cpu::amx::kTable, "AMX BF16 and INT8, and Linux 5.16", LATENTA_HAS_AMX, false},
#endif
#ifdef LATENTA_HAS_AVX512_BF16
    Candidate{&cpu::avx512_bf16::kTable, "AVX-512 F, BW, DQ, VL, BF16 and VNNI",
              LATENTA_HAS_AVX512_BF16, true},
#endif
#ifdef LATENTA_HAS_AVX512_VNNI
    Candidate{&cpu::avx512_vnni::kTable, "AVX-512 F, BW, DQ, VL and VNNI", LATENTA_HAS_AVX512_VNNI,
              true},
#endif
#ifdef LATENTA_HAS_AVX512
    Candidate{&cpu::avx512::kTable, "AVX-512 F, BW, DQ and VL", LATENTA_HAS_AVX512, true},
#endif
#ifdef LATENTA_HAS_AVX2
    Candidate{&cpu::avx2::kTable, "AVX2, FMA and F16C", LATENTA_HAS_AVX2, true},
#endif
#ifdef LATENTA_HAS_NEON_BF16
    Candidate{&cpu::neon_bf16::kTable, "NEON DotProd and BF16", LATENTA_HAS_NEON_BF16, false},
#endif
#ifdef LATENTA_HAS_NEON
    Candidate{&cpu::neon::kTable, "NEON DotProd", LATENTA_HAS_NEON, false},
#endif
    Candidate{&cpu::portable::kTable, "any processor", always, true},
};

}  // namespace

std::span<const Candidate> candidates() { return kCandidates; }

const KernelTable& portable_kernels() { return cpu::portable::kTable; }

bool is_trusted(const Candidate& set) {
  return set.has_run_on_hardware || kernels_agree(*set.table, portable_kernels());
}

const KernelTable& first_trusted(std::span<const Candidate> sets) {
  for (const Candidate& set : sets) {
    if (!set.supported()) continue;
    if (is_trusted(set)) return *set.table;
    std::fprintf(stderr,
                 "latenta: the %s kernels disagreed with the portable ones, so they are not used\n",
                 set.table->name);
  }
  return portable_kernels();
}

}  // namespace latenta
