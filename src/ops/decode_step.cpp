#include "ops/decode_step.hpp"

#include "ops/checks/host_indices.hpp"
#include "ops/launch.hpp"
#include "ops/wrapped_attention.hpp"

namespace latenta {
namespace {

DecodeStepCall call_of(const DecodeStepArgs& args, const Wrapped& attention) {
  return {without_unused_table(args.preprocess), {attention.args()}, args.values};
}

Check check_of(const DecodeStepArgs& args) {
  return {"mla_layer", {"the cache", args.preprocess.cache.latent}};
}

}  // namespace

void decode_step(const DecodeStepArgs& args, const Context& context) {
  const Check check = check_of(args);
  Context checking = context;
  checking.check_only = true;
  if (HostIndices(check, context).readable()) {
    checking.copy_to_host = [&](const std::byte* source, std::span<std::byte> target) {
      cuda::copy_to_host(launch_of(check, context), source, target);
    };
  }
  mla_preprocess(args.preprocess, checking);
  mla_decode(args.attention, checking);
  project(args.values, checking);

  Context silent = context;
  silent.on_launch = nullptr;
  launch(check, &KernelTable::decode_step, call_of(args, Wrapped(args.attention)), silent);
  for (const char* name : {"mla_preprocess", "mla_decode", "project"}) {
    if (context.on_launch) context.on_launch(name);
  }
}

/// Each operator's own size also checks its shapes.
std::size_t workspace_size(const DecodeStepArgs& args, const Context& context) {
  return workspace_size(args.preprocess, context) + workspace_size(args.attention, context) +
         workspace_size(args.values, context);
}

}  // namespace latenta
