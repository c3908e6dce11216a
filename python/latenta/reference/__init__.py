"""Each operator in plain PyTorch, short enough to be its definition.

The arguments are the operators' own, unchecked. Results are float64. The compressor and the
compressed layer's stages take one whole sequence, and no cache.
"""

from latenta.reference.attention import (
    merge_states,
    mla_decode,
    paged_attention,
    sparse_mla,
    varlen_attention,
)
from latenta.reference.cache import read_cache, slots_of, write_cache
from latenta.reference.compressed import (
    compress,
    compressed_attend,
    compressed_prepare,
    compressed_project_out,
)
from latenta.reference.projections import bmm_transpose, bmm_transpose_fp8, mla_preprocess, project
from latenta.reference.rope import mrope
from latenta.reference.sparse import index_scores, topk_indices

__all__ = [
    "bmm_transpose",
    "bmm_transpose_fp8",
    "compress",
    "compressed_attend",
    "compressed_prepare",
    "compressed_project_out",
    "index_scores",
    "merge_states",
    "mla_decode",
    "mla_preprocess",
    "mrope",
    "paged_attention",
    "project",
    "read_cache",
    "slots_of",
    "sparse_mla",
    "topk_indices",
    "varlen_attention",
    "write_cache",
]
