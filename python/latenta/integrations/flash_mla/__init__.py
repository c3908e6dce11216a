"""FlashMLA's functions, on any device and for any shape. Only conventions are translated here.

B is sequences, Q queries in each, H query heads and Hk key heads. An LSE is a natural log that
leaves the sink out, and is +inf for a row without keys. FlashMLA rounds probabilities to 16
bits, so `round_probabilities` is on here.
"""

from latenta.integrations.flash_mla import fused_norm_rope_attn_rope_cast
from latenta.integrations.flash_mla.interface import (
    FP8_ENTRY_BYTES,
    FlashMLASchedMeta,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)

__all__ = [
    "FP8_ENTRY_BYTES",
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "fused_norm_rope_attn_rope_cast",
    "get_mla_metadata",
]
