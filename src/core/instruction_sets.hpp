// The builds of the CPU kernels, and which of them a processor can run.
#pragma once

#include <span>

#include "core/kernel_table.hpp"

namespace latenta {

struct Candidate {
  const KernelTable* table;
  const char* features;
  bool (*supported)();
  bool has_run_on_hardware;
};

/// Those in this build, fastest first. The last is `portable`.
std::span<const Candidate> candidates();

/// The first that is supported, and has run on hardware or else agrees with the last.
const KernelTable& first_trusted(std::span<const Candidate> sets);

}  // namespace latenta
