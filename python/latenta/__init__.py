"""Kernels for Multi-head Latent Attention and M-RoPE.

Shapes use T tokens, B sequences, H heads, C latent width, R rope width, N no-rope key width and
V value width.
"""

# PyTorch must load first: the kernels then find its OpenMP runtime, and share its threads.
import torch  # noqa: F401

# isort: split
from latenta import _native, context_parallel, reference
from latenta._cuda import check_indices
from latenta.attention import AttentionState, merge_states, mla_decode, varlen_attention
from latenta.batch import Batch
from latenta.bmm import bmm_transpose, bmm_transpose_fp8
from latenta.cache import CacheRows, LatentCache, read_cache, slots_of, write_cache
from latenta.indexer import IndexerWeights, LayerNorm
from latenta.integrations.transformers import UnsupportedError, disable, enable
from latenta.layer import MLAAttention
from latenta.models.rope_tables import rope_table_for
from latenta.pages import OutOfPagesError, PageAllocator
from latenta.preprocess import Queries, mla_preprocess
from latenta.projections import (
    Fp8Projection,
    Int8Projection,
    Projection,
    StaticInt8Projection,
    project,
)
from latenta.rope import mrope, rope_table
from latenta.runtime import (
    InstructionSet,
    active_isa,
    cuda_architectures,
    instruction_sets,
    select_isa,
)
from latenta.sparse import index_scores, sparse_mla, topk_indices
from latenta.weights import MLAWeights, RMSNorm

__version__ = _native.version()

__all__ = [
    "AttentionState",
    "Batch",
    "CacheRows",
    "Fp8Projection",
    "IndexerWeights",
    "InstructionSet",
    "Int8Projection",
    "LatentCache",
    "LayerNorm",
    "MLAAttention",
    "MLAWeights",
    "OutOfPagesError",
    "PageAllocator",
    "Projection",
    "Queries",
    "RMSNorm",
    "StaticInt8Projection",
    "UnsupportedError",
    "active_isa",
    "bmm_transpose",
    "bmm_transpose_fp8",
    "check_indices",
    "context_parallel",
    "cuda_architectures",
    "disable",
    "enable",
    "index_scores",
    "instruction_sets",
    "merge_states",
    "mla_decode",
    "mla_preprocess",
    "mrope",
    "project",
    "read_cache",
    "reference",
    "rope_table",
    "rope_table_for",
    "select_isa",
    "slots_of",
    "sparse_mla",
    "topk_indices",
    "varlen_attention",
    "write_cache",
]
