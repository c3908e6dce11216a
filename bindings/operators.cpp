#include "operators.hpp"

namespace latenta::bindings {
namespace {

template <typename Args>
void bind(nb::module_& module, const char* name, void (*op)(const Args&, const Context&)) {
  define<Args>(module, name, op);
}

void preprocess(const MlaPreprocessArgs& args, const Context& context) {
  prefer_huge_pages(args.q);
  mla_preprocess(args, context);
}

}  // namespace

void define_operators(nb::module_& module) {
  bind(module, "write_cache", write_cache);
  bind(module, "read_cache", read_cache);
  bind(module, "slots_of", slots_of);
  bind(module, "mla_preprocess", preprocess);
  bind(module, "mla_decode", mla_decode);
  bind(module, "sparse_mla", sparse_mla);
  bind(module, "varlen_attention", varlen_attention);
  bind(module, "paged_attention", paged_attention);
  bind(module, "merge_states", merge_states);
  bind(module, "bmm_transpose", bmm_transpose);
  bind(module, "bmm_transpose_fp8", bmm_transpose_fp8);
  bind(module, "project", project);
  bind(module, "mrope", mrope);
  bind(module, "index_scores", index_scores);
  bind(module, "topk_indices", topk_indices);
  bind(module, "compress", compress);
  // This is no operator of its own. The Triton back end checks its attention kernel against it.
  bind(module, "attention", attention);
  module.attr("operators").attr("remove")("attention");
}

}  // namespace latenta::bindings
