#include "ops/segments.hpp"

#include <algorithm>
#include <vector>

#include "core/attention_options.hpp"
#include "latenta/merge_states.hpp"
#include "ops/pipeline.hpp"

namespace latenta {
namespace {

void check_kind(const Check& check, const Segment& segment, std::size_t i) {
  const bool paged = segment.block_table.has_value();
  check.that(paged != segment.indices.has_value(), "segments[", i,
             "] must have either indices or a block_table");
  check.that(paged ? segment.seq_lens && !segment.counts
                   : !segment.seq_lens && !segment.cu_seqlens_q && !segment.window,
             "segments[", i, "] must have ",
             paged ? "seq_lens, and no counts, beside its block_table"
                   : "no seq_lens, cu_seqlens_q or window beside its indices");
}

/// Calls `body(op, args)` with the call that attends to one further segment.
template <typename Args, typename Body>
void with_call_for(const Args& args, const Segment& segment, const Body& body) {
  const auto fill = [&](auto call) {
    copy_options(args, call);
    call.q_latent = args.q_latent;
    call.q_rope = args.q_rope;
    call.cache = segment.cache;
    call.integer_products &= segment.cache.latent.dtype == DType::kInt8;
    call.sink.reset();
    return call;
  };
  if (segment.indices) {
    body(sparse_mla, fill(SparseMlaArgs{.indices = *segment.indices, .counts = segment.counts}));
  } else if (segment.block_table && segment.seq_lens) {
    MlaDecodeArgs call = fill(MlaDecodeArgs{.block_table = *segment.block_table,
                                            .seq_lens = *segment.seq_lens,
                                            .cu_seqlens_q = segment.cu_seqlens_q});
    call.causal = segment.causal;
    call.window = segment.window;
    call.visible = call.first_visible = call.hide = std::nullopt;
    body(mla_decode, call);
  }
}

/// Calls `body(op, call)` for each further segment, whose errors then name it.
template <typename Args, typename Body>
void for_each_call(const Check& check, const Args& args, const Body& body) {
  check.that(!options_of(args).max_logits, "max_logits must be left out with segments, got one");
  check.that(!options_of(args).q_scale, "q_scale must be left out with segments, got one");
  for (std::size_t i = 0; i < args.segments.size(); ++i) {
    check_kind(check, args.segments[i], i);
    try {
      with_call_for(args, args.segments[i], body);
    } catch (const Error& error) {
      throw Error(error.kind(), message(check.op(), ": in segments[", i, "], ", error.what()));
    }
  }
}

/// Whether the CPU's kernel can take all keys as one list: it then only needs each row's address.
bool is_one_list(const SparseMlaArgs& args) {
  const Check check("sparse_mla", {"the cache", args.cache.latent});
  const Cache first(args.cache);
  const auto is_alike = [&](const Segment& segment) {
    try {
      return segment.indices && first.reads_like(check.cache(segment.cache));
    } catch (const Error&) {
      return false;  // The segment's own call reports it.
    }
  };
  return first.device == Device::kCpu && std::ranges::all_of(args.segments, is_alike);
}

/// Has `check_call(op, call)` check each further segment as a call of its own.
template <typename Args, typename CheckCall>
void check_lists(const Check& check, const Args& args, const CheckCall& check_call) {
  for_each_call(check, args, [&](auto op, auto call) {
    call.out = args.out;
    call.lse = args.lse;
    check_call(op, call);
  });
}

/// Only the last step writes to the caller's tensors, so a bad index in any segment leaves them.
template <typename Args>
void steps(Pipeline& pipeline, const Check& check, const Args& args) {
  std::vector<TensorView> outs;
  std::vector<TensorView> lses;
  const auto attend = [&]<typename Call>(void (*op)(const Call&, const Context&), Call call) {
    const auto& shape = args.out.shape;
    call.out = outs.emplace_back(pipeline.take(DType::kFloat32, {shape[0], shape[1], shape[2]}));
    call.lse = lses.emplace_back(pipeline.take(DType::kFloat32, {shape[0], shape[1]}));
    pipeline.call(op, call);
  };
  Args first = args;
  first.segments = {};
  first.sink.reset();
  if constexpr (std::is_same_v<Args, MlaDecodeArgs>) {
    attend(mla_decode, first);
  } else {
    attend(sparse_mla, first);
  }
  for_each_call(check, args, attend);
  pipeline.call(merge_states, MergeStatesArgs{outs, lses, args.out, args.lse, args.sink});
}

}  // namespace

template <typename Args>
void attend_segments(const Check& check, const Args& args, const Context& context) {
  if constexpr (std::is_same_v<Args, SparseMlaArgs>) {
    if (is_one_list(args)) {
      check_lists(check, args, [](auto op, const auto& call) { op(call, {.check_only = true}); });
      return launch(check, &KernelTable::sparse_mla, args, context);
    }
  }
  const auto all = [&](Pipeline& pipeline) { steps(pipeline, check, args); };
  Pipeline::run(check, context, all, [&] {
    for (const Segment& segment : args.segments) {
      const LatentCache& cache = segment.cache;
      check.results({{"out", args.out}, {"lse", args.lse}}, {{"a segment's latent", cache.latent},
                                                             {"a segment's rope", cache.rope},
                                                             {"a segment's scale", cache.scale}});
    }
  });
}

template <typename Args>
std::size_t segments_workspace_size(const Check& check, const Args& args, const Context& context) {
  if constexpr (std::is_same_v<Args, SparseMlaArgs>) {
    if (is_one_list(args)) {
      check_lists(check, args, [](auto /*op*/, const auto& call) {
        static_cast<void>(workspace_size(call, {.check_only = true}));
      });
      return scratch_size(check, &KernelTable::sparse_mla, args, context);
    }
  }
  return Pipeline::size_of(check, context,
                           [&](Pipeline& pipeline) { steps(pipeline, check, args); });
}

template void attend_segments(const Check&, const MlaDecodeArgs&, const Context&);
template void attend_segments(const Check&, const SparseMlaArgs&, const Context&);
template std::size_t segments_workspace_size(const Check&, const MlaDecodeArgs&, const Context&);
template std::size_t segments_workspace_size(const Check&, const SparseMlaArgs&, const Context&);

}  // namespace latenta
