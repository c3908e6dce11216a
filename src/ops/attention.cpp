// Segments may differ in format. Unless they are one list, each goes through the kernel that reads
// it, and their float32 states are merged with the sink.
#include "latenta/attention.hpp"

#include <vector>

#include "format/key_set.hpp"
#include "latenta/merge_states.hpp"
#include "ops/checks/attention.hpp"
#include "ops/pipeline.hpp"
#include "ops/wrapped_attention.hpp"

namespace latenta {
namespace {

void attend_and_merge(Pipeline& pipeline, const AttentionArgs& args) {
  const auto& shape = args.out.shape;
  const auto new_lse = [&] { return pipeline.take(DType::kFloat32, {shape[0], shape[1]}); };
  std::vector<TensorView> outs;
  std::vector<TensorView> lses;
  AttentionCall call{args};
  call.sink.reset();
  for (const Segment& segment : args.segments) {
    call.segments = {&segment, 1};
    call.out = outs.emplace_back(pipeline.take(DType::kFloat32, {shape[0], shape[1], shape[2]}));
    call.lse = lses.emplace_back(new_lse());
    pipeline.launch(&KernelTable::attention, call);
    call.raises_max_logits = true;
  }
  pipeline.call(merge_states, {outs, lses, args.out, args.lse.value_or(lses[0]), args.sink});
}

void attention_as(const AttentionNames& names, const AttentionArgs& args, const Context& context) {
  const Check check = check_attention(names, args);
  check_attention_memory(check, names, args, context);
  if (context.check_only) return;
  if (is_one_list(args)) return launch(check, &KernelTable::attention, {args}, context);
  Pipeline::run(
      check, context, [&](Pipeline& pipeline) { attend_and_merge(pipeline, args); }, [] {});
}

std::size_t workspace_size_as(const AttentionNames& names, const AttentionArgs& args,
                              const Context& context) {
  const Check check = check_attention(names, args);
  if (is_one_list(args)) return scratch_size(check, &KernelTable::attention, {args}, context);
  return Pipeline::size_of(check, context,
                           [&](Pipeline& pipeline) { attend_and_merge(pipeline, args); });
}

void run(const Wrapped& call, const Context& context) {
  attention_as(call.names(), call.args(), context);
}

std::size_t size_for(const Wrapped& call, const Context& context) {
  return workspace_size_as(call.names(), call.args(), context);
}

}  // namespace

void attention(const AttentionArgs& args, const Context& context) {
  attention_as({}, args, context);
}

void mla_decode(const MlaDecodeArgs& args, const Context& context) { run(Wrapped(args), context); }

void sparse_mla(const SparseMlaArgs& args, const Context& context) { run(Wrapped(args), context); }

void paged_attention(const PagedAttentionArgs& args, const Context& context) {
  run(Wrapped(args), context);
}

void varlen_attention(const VarlenAttentionArgs& args, const Context& context) {
  run(Wrapped(args), context);
}

std::size_t workspace_size(const AttentionArgs& args, const Context& context) {
  return workspace_size_as({}, args, context);
}

std::size_t workspace_size(const MlaDecodeArgs& args, const Context& context) {
  return size_for(Wrapped(args), context);
}

std::size_t workspace_size(const SparseMlaArgs& args, const Context& context) {
  return size_for(Wrapped(args), context);
}

std::size_t workspace_size(const PagedAttentionArgs& args, const Context& context) {
  return size_for(Wrapped(args), context);
}

std::size_t workspace_size(const VarlenAttentionArgs& args, const Context& context) {
  return size_for(Wrapped(args), context);
}

}  // namespace latenta
