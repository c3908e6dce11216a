"""Further keys for one softmax."""

from typing import NamedTuple

from torch import Tensor

from latenta.cache.paged import LatentCache


class Segment(NamedTuple):
    """A cache, and a way to name its rows: either `indices`, or `block_table` and `seq_lens`.

    The cache has the widths and dtype of the call's own, in any form. The other members mean what
    they do in `sparse_mla` and `mla_decode`.
    """

    cache: LatentCache
    indices: Tensor | None = None
    counts: Tensor | None = None
    block_table: Tensor | None = None
    seq_lens: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    causal: bool = True
    window: int | None = None
