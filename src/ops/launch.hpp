// The last step of every operator: find its kernel and scratch memory, and run it.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/kernel_table.hpp"
#include "core/scoped_value.hpp"
#include "cpu/threads/team.hpp"
#include "cuda/backend.hpp"
#include "latenta/context.hpp"
#include "ops/checks/check.hpp"

namespace latenta {

/// An operator's entry in every back end's table.
template <typename Args>
using Entry = const Kernel<Args>* KernelTable::*;

inline Launch launch_of(const Check& check, const Context& context) {
  check.that(context.threads >= 0, "context.threads must not be negative, got ", context.threads);
  check.that(context.threads > 0 || !context.executor,
             "context.threads must be given with context.executor, got 0");
  const int by_default = cpu::openmp_threads();
  check.that(context.threads <= 1 || context.executor || by_default > 0,
             "context.executor must be set for ", context.threads,
             " threads, as this build has no OpenMP");
  return {.op = check.op(),
          .context = &context,
          .threads = context.threads > 0 ? context.threads : std::max(by_default, 1),
          .device_index = check.lead().device_index,
          .workspace = nullptr};
}

inline std::byte* workspace_of(const Check& check, const Context& context, std::size_t bytes) {
  if (bytes > 0 && context.allocate) {
    auto* workspace = static_cast<std::byte*>(context.allocate(bytes));
    check.that(workspace != nullptr, "context.allocate must return ", bytes, " bytes, got null");
    return workspace;
  }
  check.that(context.workspace.size() >= bytes, "context.workspace must hold ", bytes,
             " bytes (see workspace_size), got ", context.workspace.size());
  return context.workspace.data();
}

/// Calls `steps(context)`, which runs several operators. On a GPU it first walks them without
/// launching, so that a kernel that fails its check is found before any of them has written.
template <typename Steps>
void run_checked(const Check& check, const Context& context, const Steps& steps) {
  if (check.lead().device == Device::kCuda && !cuda::only_checking) {
    Context silent = context;
    silent.on_launch = nullptr;
    const ScopedValue checking(cuda::only_checking, true);
    steps(silent);
  }
  steps(context);
}

template <typename Args>
std::size_t scratch_size(const Check& check, Entry<Args> entry, const Args& args,
                         const Context& context) {
  if (context.check_only) return 0;
  const Kernel<Args>* kernel = check.kernels().*entry;
  if (kernel->workspace_size == nullptr) return 0;
  return kernel->workspace_size(args, launch_of(check, context));
}

template <typename Args>
void launch(const Check& check, Entry<Args> entry, const Args& args, const Context& context) {
  if (context.check_only) return;
  const Kernel<Args>* kernel = check.kernels().*entry;
  Launch launch = launch_of(check, context);
  launch.sized_for_contents = static_cast<bool>(context.allocate);
  const std::size_t bytes = kernel->workspace_size ? kernel->workspace_size(args, launch) : 0;
  launch.workspace = workspace_of(check, context, bytes);
  const auto executing = cpu::use_executor_of(context);
  kernel->run(args, launch);
  if (context.on_launch) context.on_launch(check.op());
}

}  // namespace latenta
