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

/// The kernels that all others are compared with.
const KernelTable& portable_kernels();

/// While this is set, this thread's calls on the CPU run those, whatever the environment forces.
inline thread_local bool only_portable = false;

/// Whether a supported set has run on hardware, or else agrees with the portable kernels.
bool is_trusted(const Candidate& set);

/// The first that is supported and trusted. Warns on standard error of each that disagrees.
const KernelTable& first_trusted(std::span<const Candidate> sets);

}  // namespace latenta
