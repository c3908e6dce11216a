"""One long context over several ranks of `torch.distributed`."""

from latenta.context_parallel.attention import decode
from latenta.context_parallel.batch import GridAllocator, GridBatch
from latenta.context_parallel.grid import Grid
from latenta.context_parallel.ownership import Shard, head_and_tail
from latenta.context_parallel.selection import topk_indices

__all__ = ["Grid", "GridAllocator", "GridBatch", "Shard", "decode", "head_and_tail", "topk_indices"]
