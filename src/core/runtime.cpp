// The choice of back end and instruction set.
#include "latenta/runtime.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "core/instruction_sets.hpp"
#include "core/kernel_table.hpp"
#include "core/message.hpp"
#include "cuda/backend.hpp"
#include "latenta/error.hpp"

namespace latenta {
namespace {

/// Asking for a set by name skips no check. A set that has agreed is not compared again.
const KernelTable& checked(std::string_view source, const Candidate& set) {
  static std::atomic<unsigned> agreed{0};
  const unsigned bit = 1U << (&set - candidates().data());
  if ((agreed & bit) == 0 && !is_trusted(set)) {
    throw Error(Error::Kind::kWrongKernel,
                message(source, " is '", set.table->name,
                        "', whose kernels disagreed with the portable ones on this processor"));
  }
  agreed |= bit;
  return *set.table;
}

const KernelTable& table_named(std::string_view source, std::string_view name) {
  std::string names;
  for (const Candidate& candidate : candidates()) {
    names += message(names.empty() ? "" : ", ", candidate.table->name);
    if (candidate.table->name != name) continue;
    if (candidate.supported()) return checked(source, candidate);
    throw Error(Error::Kind::kValue, message(source, " is '", name,
                                             "', which cannot run here: it needs a processor with ",
                                             candidate.features));
  }
  throw Error(Error::Kind::kValue,
              message(source, " must be one of ", names, ", got '", name, "'"));
}

/// LATENTA_BACKEND. Python sends calls to its own back ends before they get here.
std::string read_backend() {
  const std::string_view backend = environment("LATENTA_BACKEND");
  if (backend.empty() || backend == "triton-prefill") return "";
  if (backend == "cpu" || backend == "triton" || backend == "pytorch" ||
      (backend == "cuda" && cuda::kernels() != nullptr)) {
    return std::string(backend);
  }
  throw Error(Error::Kind::kValue,
              message("LATENTA_BACKEND must be pytorch, triton, triton-prefill, or ",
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
  return first_trusted(candidates());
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
  if (only_portable && device == Device::kCpu) return portable_kernels();
  const std::string_view forced = forced_backend();
  if (forced == "triton" || forced == "pytorch") {
    throw Error(Error::Kind::kValue,
                message(op, ": LATENTA_BACKEND is ", forced, ", which runs only from Python"));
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
  sets.reserve(candidates().size());
  for (const Candidate& candidate : candidates()) {
    sets.push_back({candidate.table->name, candidate.features, candidate.supported()});
  }
  return sets;
}

bool has_run_on_hardware(std::string_view name) {
  return std::ranges::any_of(candidates(), [&](const Candidate& set) {
    return set.table->name == name && set.has_run_on_hardware;
  });
}

std::string active_isa() { return active_kernels().name; }

void select_isa(std::string_view name) {
  forced_backend();
  selected = &table_named("select_isa: name", name);
}

std::string version() { return LATENTA_VERSION; }

std::string compiler() { return LATENTA_COMPILER; }

}  // namespace latenta
