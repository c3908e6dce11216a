"""Kernels for Multi-head Latent Attention and M-RoPE.

Shapes use T tokens, B sequences, H heads, C latent width, R rope width, N no-rope key width and
V value width.
"""

from latenta import context_parallel, reference, synthetic  # noqa: F401
from latenta._core import pickled as _pickled
from latenta._core.library import extension as _extension
from latenta._core.paths import get_cmake_dir, get_include, get_library, get_pkg_config_dir
from latenta._core.types import AttentionState, CacheRows, CompressedQueries, HeadNorm, Queries
from latenta.backends.flags import check_indices
from latenta.backends.runtime import (
    InstructionSet,
    active_isa,
    cuda_architectures,
    instruction_sets,
    select_isa,
)
from latenta.cache.paged import LatentCache
from latenta.cache.parts import BytePlace, RowPart
from latenta.cache.segment import Segment
from latenta.integrations.transformers import UnsupportedError, disable, enable, from_pretrained
from latenta.layer.attention import MLAAttention
from latenta.layer.batch import Batch
from latenta.layer.compressed.attention import CompressedAttention
from latenta.layer.compressed.pages import CompressedAllocator
from latenta.layer.compressed.stages import (
    compressed_attend,
    compressed_prepare,
    compressed_project_out,
)
from latenta.layer.compressed.step import CompressedBatch, CompressedCaches
from latenta.layer.indexer import PooledKeys
from latenta.layer.pages import OutOfPagesError, PageAllocator
from latenta.models.kimi_k2 import register_kimi_k2 as _register_kimi_k2
from latenta.models.rope_tables import rope_table_for
from latenta.ops.attention import merge_states, mla_decode, paged_attention, varlen_attention
from latenta.ops.bmm import bmm_transpose, bmm_transpose_fp8, prepare_bmm
from latenta.ops.cache import read_cache, slots_of, write_cache
from latenta.ops.compress import compress
from latenta.ops.preprocess import mla_preprocess
from latenta.ops.project import project
from latenta.ops.rope import mrope, rope_table
from latenta.ops.sparse import index_scores, sparse_mla, topk_indices
from latenta.weights.compressed import (
    Candidates,
    CompressedWeights,
    CompressorWeights,
    EntryIndexerWeights,
)
from latenta.weights.indexer import HeadScaling, IndexerWeights, KeyPooling, LayerNorm
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm
from latenta.weights.prepared import PreparedWeights
from latenta.weights.projections import (
    Fp8Projection,
    Int8Projection,
    Projection,
    StaticInt8Projection,
    WeightOnlyInt8Projection,
)

_pickled.install()
_register_kimi_k2()

__version__ = _extension.version()

__all__ = [
    "AttentionState",
    "Batch",
    "BytePlace",
    "CacheRows",
    "Candidates",
    "CompressedAllocator",
    "CompressedAttention",
    "CompressedBatch",
    "CompressedCaches",
    "CompressedQueries",
    "CompressedWeights",
    "CompressorWeights",
    "EntryIndexerWeights",
    "Fp8Projection",
    "HeadNorm",
    "HeadScaling",
    "IndexerWeights",
    "InstructionSet",
    "Int8Projection",
    "KeyPooling",
    "LatentCache",
    "LayerNorm",
    "MLAAttention",
    "MLAWeights",
    "OutOfPagesError",
    "PageAllocator",
    "PooledKeys",
    "PreparedWeights",
    "Projection",
    "Queries",
    "RMSNorm",
    "RowPart",
    "Segment",
    "StaticInt8Projection",
    "UnsupportedError",
    "WeightOnlyInt8Projection",
    "active_isa",
    "bmm_transpose",
    "bmm_transpose_fp8",
    "check_indices",
    "compress",
    "compressed_attend",
    "compressed_prepare",
    "compressed_project_out",
    "context_parallel",
    "cuda_architectures",
    "disable",
    "enable",
    "from_pretrained",
    "get_cmake_dir",
    "get_include",
    "get_library",
    "get_pkg_config_dir",
    "index_scores",
    "instruction_sets",
    "merge_states",
    "mla_decode",
    "mla_preprocess",
    "mrope",
    "paged_attention",
    "prepare_bmm",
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

_pickled.publish(__name__)
