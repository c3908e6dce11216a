// Compares each kernel with the portable ones, before its first use on a device.
#pragma once

#include <functional>
#include <string>
#include <type_traits>

#include "core/instruction_sets.hpp"
#include "cuda/backend.hpp"
#include "samples/samples.hpp"

namespace latenta::cuda {

/// One real call of an entry of the table, without its argument type.
struct EntryCall {
  const char* entry;
  std::string form;
  /// Runs the real call.
  std::function<void(const Launch&)> run;
  /// Builds the call's sample, and runs it on the GPU; with a null launch, in the portable kernels.
  std::function<void(Sample&, const Launch*)> run_sample;
};

/// Throws Error unless all kernels that the call would launch agree on a sample of its form. That
/// is tried once for each device, form and choice of tiles. Nothing of the caller's is written.
void require_agreement(const EntryCall& call, const Launch& launch);

/// For tests that plant faults.
void forget_verdicts();

template <typename Args>
void run_portably(Sample& sample, const Kernel<Args>* KernelTable::* entry, const Args& args) {
  const KernelTable& portable = portable_kernels();
  if constexpr (std::is_same_v<Args, DecodeStepCall>) {
    sample.run(*portable.mla_preprocess, args.preprocess);
    sample.run(*portable.attention, args.attention);
    sample.run(*portable.project, args.values);
  } else {
    sample.run(*(portable.*entry), args);
  }
}

/// The same kernel behind its check.
template <auto kKernel, auto kEntry, typename Args>
const Kernel<Args>* checked(const char* entry, const Kernel<Args>& /*deduced*/) {
  static const char* const name = entry;
  const auto run = [](const Args& args, const Launch& launch) {
    Sample form;
    sample_of(args, form);
    const auto run_sample = [&](Sample& sample, const Launch* on_gpu) {
      if (on_gpu != nullptr) return sample.run<Args>(*kKernel, sample_of(args, sample), *on_gpu);
      run_portably<Args>(sample, kEntry, sample_of(args, sample));
    };
    require_agreement(
        {name, form.form(), [&](const Launch& own) { kKernel->run(args, own); }, run_sample},
        launch);
    if (!only_checking) kKernel->run(args, launch);
  };
  static const Kernel<Args> kernel{run, kKernel->workspace_size};
  return &kernel;
}

}  // namespace latenta::cuda
