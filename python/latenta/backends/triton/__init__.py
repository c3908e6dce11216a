"""The Triton back end. Its functions take a `torch.ops.latenta` schema's arguments, checked."""

from collections.abc import Callable
from functools import partial

import triton

from latenta.backends.pytorch.dense import mla_preprocess
from latenta.backends.triton import attention, cache, interpreter, merge, products

if triton.knobs.runtime.interpret:
    interpreter.correct()

OPERATORS: dict[str, Callable[..., None]] = {
    "varlen_attention": attention.varlen_attention,
    "mla_decode": attention.mla_decode,
    "merge_states": merge.merge_states,
    "bmm_transpose": products.bmm_transpose,
    "bmm_transpose_fp8": products.bmm_transpose_fp8,
    "write_cache": cache.write_cache,
    "mla_preprocess": partial(mla_preprocess, write=cache.write_rows),  # Products are PyTorch's.
}
