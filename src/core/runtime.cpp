// The choice of back end and instruction set.
#include "latenta/runtime.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "core/kernel_table.hpp"
#include "core/message.hpp"
#include "cuda/backend.hpp"
#include "latenta/error.hpp"

#ifdef LATENTA_X86
#include <cpuid.h>
#endif

namespace latenta {

// One table for each build of src/cpu/kernels.
namespace cpu {
namespace portable {
extern const KernelTable kTable;
}
namespace avx2 {
extern const KernelTable kTable;
}
namespace avx512 {
extern const KernelTable kTable;
}
namespace avx512_bf16 {
extern const KernelTable kTable;
}
}  // namespace cpu

namespace {

#ifdef LATENTA_X86
// __builtin_cpu_supports also checks that the operating system saves the wide registers.
bool has_avx2() {
  std::array<unsigned, 4> id{};
  const bool f16c =
      __get_cpuid(1, id.data(), &id[1], &id[2], &id[3]) != 0 && (id[2] & bit_F16C) != 0;
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }
#endif

struct Candidate {
  const KernelTable* table;
  const char* features;
  bool (*supported)();
};

constexpr std::array kCandidates{
#ifdef LATENTA_X86
    Candidate{&cpu::avx512_bf16::kTable, "AVX-512 F, BW, DQ, VL and BF16", has_avx512_bf16},
    Candidate{&cpu::avx512::kTable, "AVX-512 F, BW, DQ and VL", has_avx512},
    Candidate{&cpu::avx2::kTable, "AVX2, FMA and F16C", has_avx2},
#endif
    Candidate{&cpu::portable::kTable, "any processor", [] { return true; }},
};

const KernelTable& table_named(std::string_view source, std::string_view name) {
  std::string names;
  for (const Candidate& candidate : kCandidates) {
    names += message(names.empty() ? "" : ", ", candidate.table->name);
    if (candidate.table->name != name) continue;
    if (candidate.supported()) return *candidate.table;
    throw Error(Error::Kind::kValue, message(source, " is '", name,
                                             "', which cannot run here: it needs a processor with ",
                                             candidate.features));
  }
  throw Error(Error::Kind::kValue,
              message(source, " must be one of ", names, ", got '", name, "'"));
}

/// LATENTA_BACKEND. Python sends calls to Triton before they get here.
std::string read_backend() {
  const std::string_view backend = environment("LATENTA_BACKEND");
  if (backend.empty() || backend == "triton-prefill") return "";
  if (backend == "cpu" || backend == "triton" ||
      (backend == "cuda" && cuda::kernels() != nullptr)) {
    return std::string(backend);
  }
  throw Error(Error::Kind::kValue, message("LATENTA_BACKEND must be triton, triton-prefill, or ",
                                           devices_built(), ", got '", backend, "'"));
}

std::string_view forced_backend() {
  static const std::string forced = read_backend();
  return forced;
}

const KernelTable& default_table() {
  forced_backend();
  const std::string_view forced = environment("LATENTA_ISA");
  if (!forced.empty()) return table_named("LATENTA_ISA", forced);
  return *std::ranges::find_if(kCandidates, [](const auto& set) { return set.supported(); })->table;
}

std::atomic<const KernelTable*> selected{nullptr};

}  // namespace

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string_view devices_built() {
  return cuda::kernels() != nullptr ? "cpu or cuda" : "cpu, as this build was made without nvcc";
}

const KernelTable& active_kernels() {
  if (const KernelTable* table = selected.load()) return *table;
  static const KernelTable& by_default = default_table();
  return by_default;
}

const KernelTable& kernels_for(std::string_view op, Device device) {
  const std::string_view forced = forced_backend();
  if (forced == "triton") {
    throw Error(Error::Kind::kValue,
                message(op, ": LATENTA_BACKEND is triton, which runs only from Python"));
  }
  if (!forced.empty() && forced != name_of(device)) {
    throw Error(Error::Kind::kValue,
                message(op, ": the tensors must be on ", forced,
                        ", which LATENTA_BACKEND forces, got ", name_of(device)));
  }
  return device == Device::kCuda ? *cuda::kernels() : active_kernels();
}

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
  sets.reserve(kCandidates.size());
  for (const Candidate& candidate : kCandidates) {
    sets.push_back({candidate.table->name, candidate.features, candidate.supported()});
  }
  return sets;
}

std::string active_isa() { return active_kernels().name; }

void select_isa(std::string_view name) {
  forced_backend();
  selected = &table_named("select_isa: name", name);
}

std::string version() { return LATENTA_VERSION; }

std::string compiler() { return LATENTA_COMPILER; }

}  // namespace latenta
