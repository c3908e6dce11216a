#pragma once

#include "core/kernel_table.hpp"

namespace latenta {

/// Whether two sets of CPU kernels give the same results, within rounding, on small calls
/// that reach each of their micro-kernels, and every path that uses AMX's tiles.
bool kernels_agree(const KernelTable& first, const KernelTable& second);

}  // namespace latenta
