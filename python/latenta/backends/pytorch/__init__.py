"""The plain PyTorch back end. Its functions take a checked call as keywords."""

from collections.abc import Callable

from latenta.backends import segments
from latenta.backends.pytorch import attention, cache, compress, dense, sparse

OPERATORS: dict[str, Callable[..., None]] = {
    "write_cache": cache.write_cache,
    "read_cache": cache.read_cache,
    "slots_of": cache.slots_of,
    "mla_preprocess": dense.mla_preprocess,
    "project": dense.project,
    "bmm_transpose": dense.bmm_transpose,
    "bmm_transpose_fp8": dense.bmm_transpose_fp8,
    "mrope": dense.mrope,
    "compress": compress.compress,
    **dict.fromkeys(
        segments.OPERATORS, segments.attention_operator(attention.attention, attention.merge_states)
    ),
    "merge_states": attention.merge_states,
    "index_scores": sparse.index_scores,
    "topk_indices": sparse.topk_indices,
}
