#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace latenta {

/// One build of the CPU kernels.
struct InstructionSet {
  std::string name;      ///< The value that LATENTA_ISA takes.
  std::string features;  ///< What it needs of the processor.
  bool supported;        ///< Whether this processor has that.
};

/// Every set in this build, fastest first.
[[nodiscard]] std::vector<InstructionSet> instruction_sets();

/// Whether the tests of a set have passed on a real processor. Any other set is used only after it
/// agrees with `portable` on small calls in this process.
[[nodiscard]] bool has_run_on_hardware(std::string_view name);

/// The set that operators run on: the one given to `select_isa`, else the one that LATENTA_ISA
/// names, else the fastest that is supported. Throws Error, as every operator then does, if
/// LATENTA_ISA or LATENTA_BACKEND asks for something that cannot run. Both are read at first use.
[[nodiscard]] std::string active_isa();

/// Switches the whole process to a set. Throws Error if it cannot run here, or fails that check.
void select_isa(std::string_view name);

[[nodiscard]] std::string version();

/// The compiler that built the library.
[[nodiscard]] std::string compiler();

}  // namespace latenta
