"""DeepGEMM's functions for an indexer's logits, on any device. Only conventions are translated.

`logit[t, j] = sum_h weights[t, h] * relu(q[t, h] . k[j])`, with no further factor. Queries and keys
are e4m3, each key with a float32 scale; or in an MX format: e2m1 or e4m3, with an e8m0 scale for
each 32 channels.
"""

from latenta.integrations.deep_gemm.logits import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
)

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
]
