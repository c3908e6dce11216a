// Decides whether a call may skip PyTorch's dispatcher. This runs at every call, where Python would
// take as long as a small kernel.
#pragma once

#include <nanobind/nanobind.h>

namespace latenta::bindings {

/// Defines `plain_device(call, kinds, gradients, stale)`. It returns -1 if all tensors of the call
/// are on the CPU, the index of their GPU if all are on one, and otherwise None. It is also None
/// unless each tensor is no more than its memory: of one of the two `kinds`, not lazily negated,
/// and with `gradients` not in need of one. Derived tensors are appended to the list `stale`.
void define_shortcut(nanobind::module_& module);

}  // namespace latenta::bindings
