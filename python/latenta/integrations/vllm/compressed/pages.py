"""The caches of a DeepSeek-V4 layer, which vLLM allocates, and their pages in one step."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout

from latenta._core.arguments import VALUE_DTYPES
from latenta._core.errors import UnsupportedError
from latenta.cache.paged import LatentCache, as_key_cache
from latenta.layer.compressed.step import CompressedBatch, CompressedCaches

OP = "latenta's attention of DeepSeek-V4"


class Pages(NamedTuple):
    """V4.1's model reads the first five from the window's, for its n-gram hashes."""

    block_table: Tensor
    slot_mapping: Tensor
    query_start_loc: Tensor
    num_decodes: int
    num_prefills: int
    seq_lens: Tensor
    longest: int
    tokens: int  # 0 in a step that only warms up


class PagesBuilder(AttentionMetadataBuilder):
    """It claims no support of whole graphs, so a captured one breaks at attention."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Pages:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        # All tables of such a step name block 0, which only a GPU's kernels do not check.
        is_idle = common.slot_mapping.is_cpu and not (common.slot_mapping >= 0).any()
        return Pages(
            block_table=common.block_table_tensor[:count],
            slot_mapping=common.slot_mapping,
            query_start_loc=common.query_start_loc[: count + 1],
            num_decodes=0,
            num_prefills=count,
            seq_lens=common.seq_lens[:count],
            longest=common.max_seq_len,
            tokens=0 if is_idle else int(common.query_start_loc_cpu[count]),
        )


class PagesBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(VALUE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "LATENTA_COMPRESSED"

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("the layer that owns these caches attends to them")

    @staticmethod
    def get_builder_cls() -> type[PagesBuilder]:
        return PagesBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 256

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Only these let pages of different sizes share a block."""
        return KVCacheLayout.BLHNC, KVCacheLayout.BLNHC


class Owners(NamedTuple):
    """vLLM's module for each of `CompressedCaches`."""

    window: Any
    entries: Any
    keys: Any
    state: Any
    key_state: Any

    def caches(self, dtype: torch.dtype) -> CompressedCaches:
        entries, keys, *states = (None if x is None else x.kv_cache for x in self[1:])
        return CompressedCaches(
            _rows(self.window.kv_cache, dtype),
            None if entries is None else _rows(entries, dtype),
            None if keys is None else as_key_cache(OP, keys, dtype),
            *states,
        )

    def batch(self, positions: Tensor, state_is_a_ring: bool) -> CompressedBatch:
        context = get_forward_context()

        def table(*owners: Any) -> Tensor | None:
            found = [context.attn_metadata[x.prefix].block_table for x in owners if x is not None]
            if len({x.data_ptr() for x in found}) > 1:
                raise UnsupportedError(
                    f"{OP}: vLLM must give {owners[0].prefix} and {owners[1].prefix} the same pages"
                )
            return found[0] if found else None

        step, states = context.attn_metadata[self.window.prefix], table(*self[3:])
        return CompressedBatch(
            seq_lens=step.seq_lens,
            cu_seqlens_q=step.query_start_loc,
            longest=step.longest,
            window_table=step.block_table,
            entry_table=table(self.entries, self.keys),
            # A ring is one page, however wide vLLM makes its table.
            state_table=states[:, :1] if states is not None and state_is_a_ring else states,
            positions=positions,
            chosen=context.additional_kwargs.setdefault("latenta chosen", {}),
        )


def _rows(pages: Tensor, dtype: torch.dtype) -> LatentCache:
    if pages.dtype == torch.uint8:
        return LatentCache.from_parts(pages, "584", dtype=dtype)
    return LatentCache(pages, pages[..., :0])
