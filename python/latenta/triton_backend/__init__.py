"""The Triton back end. Its functions take a `torch.ops.latenta` schema's arguments, checked."""

from collections.abc import Callable

import triton

from latenta.triton_backend import (
    attention,
    cache,
    interpreter,
    merge,
    products,
    unfused,
    unfused_sparse,
)

if triton.knobs.runtime.interpret:
    interpreter.mend()

IN_TRITON: dict[str, Callable[..., None]] = {
    "varlen_attention": attention.varlen_attention,
    "mla_decode": attention.mla_decode,
    "merge_states": merge.merge_states,
    "bmm_transpose": products.bmm_transpose,
    "bmm_transpose_fp8": products.bmm_transpose_fp8,
    "write_cache": cache.write_cache,
}
IN_PYTORCH: dict[str, Callable[..., None]] = {
    "read_cache": unfused.read_cache,
    "slots_of": unfused.slots_of,
    "mla_preprocess": unfused.mla_preprocess,
    "project": unfused.project,
    "mrope": unfused.mrope,
    "index_scores": unfused_sparse.index_scores,
    "topk_indices": unfused_sparse.topk_indices,
    "sparse_mla": unfused_sparse.sparse_mla,
}
OPERATORS = IN_TRITON | IN_PYTORCH
