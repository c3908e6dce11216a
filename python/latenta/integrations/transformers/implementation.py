"""`attn_implementation="latenta"`: transformers' attention interface, on `varlen_attention`.

It takes the masks that transformers builds for SDPA, and gives them the same meaning.
"""

import sys
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from latenta._core.errors import UnsupportedError
from latenta._core.gradients import fail_in_backward
from latenta.integrations.transformers import by_name, captured, long_prefill
from latenta.integrations.transformers.arguments import rounds_by_default
from latenta.integrations.transformers.key_ranges import KeyRanges, read_bias, read_ranges
from latenta.integrations.transformers.snapshots import Snapshot
from latenta.integrations.transformers.version import require_transformers
from latenta.layer.options import Options
from latenta.models.deepseek_v4 import is_v4_attention
from latenta.models.families import is_mla
from latenta.ops.attention import padded_attention, varlen_attention

# What models hand to an attention function, and this one cannot compute.
_REFUSED = {
    "head_mask": "a head mask",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "block_table": "a paged cache",
    "read_index": "a paged cache",
}

_NEVER_SKIPPED = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

LEAST_LAZY_ENTRIES = 1 << 20

# All layers of a step get the same mask, and comparing it costs less than reading it again.
_readings: Any = WeakIdKeyDictionary()


@cache
def _relies_on_is_causal(config_type: type) -> bool:
    """Whether the model is written for attention functions that get no mask when it is plain."""
    require_transformers("latenta")
    home = sys.modules.get(config_type.__module__.replace("configuration_", "modeling_"))
    if home is None or home.__name__ == config_type.__module__:
        return False
    if not hasattr(home, "ALL_ATTENTION_FUNCTIONS"):
        raise UnsupportedError(
            f'latenta: attn_implementation="latenta" is not supported for {config_type.__name__}, '
            "whose model computes attention by itself"
        )
    own = [x for x in vars(home).values() if isinstance(x, type) and x.__module__ == home.__name__]
    return any(getattr(x, "_supports_sdpa", False) for x in own)


def build_mask(*args: Any, **options: Any) -> Tensor | None:
    if options.get("q_length") == 1 and captured.may_be_captured(
        torch.device(options.get("device", "cpu"))
    ):
        from transformers.masking_utils import sdpa_mask

        options |= _NEVER_SKIPPED
        return sdpa_mask(*args, **options)
    mask: Tensor | None = _build_mask(args, options, may_wait=not torch.compiler.is_compiling())
    return mask


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _build_mask(args: Any, options: dict[str, Any], may_wait: bool) -> Tensor | None:
    """With `may_wait`, a large mask is not built until something needs its entries."""
    from transformers.masking_utils import sdpa_mask

    from latenta.integrations.transformers.lazy_masks import LazyMask

    config_type: type = type(options.get("config"))
    if not _relies_on_is_causal(config_type):
        options |= _NEVER_SKIPPED
    queries = options.get("q_length", 0)
    is_large = queries > 1 and queries * options.get("kv_length", 0) >= LEAST_LAZY_ENTRIES
    if args or not may_wait or not is_large:
        mask: Tensor | None = sdpa_mask(*args, **options)
        return mask
    # transformers alone decides whether a mask is needed. For that, one entry will do.
    trial: dict[str, Any] = options | {"mask_function": _one_entry, "use_vmap": False}
    if sdpa_mask(**trial) is None:
        return None
    given = signature(sdpa_mask).bind(**options | _NEVER_SKIPPED)
    given.apply_defaults()
    return LazyMask.of({name: x for name, x in given.arguments.items() if name != "kwargs"})


def _one_entry(batch: Tensor, *_: Tensor) -> Tensor:
    return batch >= 0


def _check_options(dropout: float, options: dict[str, Any]) -> None:
    problems = [what for name, what in _REFUSED.items() if options.get(name) is not None]
    if options.get("output_attentions"):
        problems.append("output_attentions")
    if dropout:
        problems.append("attention dropout; call model.eval()")
    if problems:
        raise UnsupportedError(
            f'latenta: attn_implementation="latenta" does not support {min(problems)}'
        )


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [B, H, Q, D] queries and [B, Hkv, K, D] keys and values to [B, Q, H, D]."""
    if is_mla(module):
        by_name.when_run(module)
    elif is_v4_attention(module):
        raise UnsupportedError(
            'latenta: DeepSeek-V4 takes attn_implementation="latenta" only as it is loaded; '
            "call latenta.enable(model)"
        )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if "round_probabilities" not in options:
        options["round_probabilities"] = rounds_by_default(module)
    arguments = (query, key, value, attention_mask, dropout, scaling, bool(causal), options)
    # A decode step of a small model is so short that even unused wrappers would show.
    is_break = torch.compiler.is_compiling() and not _is_captured(query.shape[2], query)
    attend = _attend_outside_graph if is_break else _attend
    if not torch.is_grad_enabled():
        return attend(*arguments), None
    with torch.no_grad():
        out = attend(*arguments)
    inputs = query, key, value, attention_mask, options.get("position_bias")
    return fail_in_backward(out, tuple(x for x in inputs if x is not None)), None


def _is_captured(queries: int, like: Tensor) -> bool:
    """Such a step takes its mask as a bias, which needs no reading on the host."""
    return queries == 1 and captured.may_be_captured(like.device)


def in_place_of_sdpa(
    module: Any, inputs: tuple[Tensor, Tensor, Tensor, Any], options: dict[str, Any]
) -> tuple[Tensor, None]:
    """SDPA knows a window and packed sequences by its mask alone."""
    options |= {"sliding_window": None, "cu_seq_lens_q": None}
    return attention(module, *inputs, **options)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
    causal: bool,
    options: dict[str, Any],
) -> Tensor:
    _check_options(dropout, options)
    batch, heads, queries, width = q.shape
    scale = width**-0.5 if scale is None else scale
    device = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (q, k, v))
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    key_rows, _, keys, value_width = v.shape
    if key_rows != batch:
        k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)

    if (sink := options.get("s_aux")) is not None or (sink := options.get("sinks")) is not None:
        sink = sink.detach().float().flatten()
    window, rounds = options.get("sliding_window"), options["round_probabilities"]
    window = window if window is not None and keys > window else None
    softcap, bias = options.get("softcap"), options.get("position_bias")
    if (
        queries > 1
        and keys >= queries
        and long_prefill.suits_sdpa(q, queries, 1, Options(round_probabilities=rounds))
    ):
        others = mask, sink, window, softcap, bias, options.get("cu_seq_lens_q")
        if all(x is None for x in others):
            seen = queries if causal else keys  # Further keys are the empty end of a static cache.
            return long_prefill.by_sdpa(q, k[:, :, :seen], v[:, :, :seen], scale, causal)
    q = (q if queries == 1 else q.transpose(1, 2)).reshape(batch * queries, heads, width)
    if mask is not None:
        reading: KeyRanges | Tensor
        if _is_captured(queries, q):
            reading = read_bias(mask, batch, queries, keys)
        else:
            reading = reading_of(mask, (batch, queries, keys), as_bias=bias is not None)
        if isinstance(reading, KeyRanges):
            out = _masked(q, k, v, scale, sink, rounds, softcap, reading)
            return out.view(batch, queries, heads, value_width)
        bias, causal, window = reading if bias is None else bias + reading, False, None
    if window is not None and not causal:
        raise UnsupportedError(
            f"latenta: a sliding window of {window} over {keys} keys needs its mask"
        )
    cu_seqlens_q = options.get("cu_seq_lens_q") if mask is None else None
    if bias is not None:
        if cu_seqlens_q is not None:
            raise UnsupportedError(
                "latenta: a position bias over packed sequences needs their mask"
            )
        offsets, lengths = _even_lengths(batch, queries, keys, causal, q.device)
        out = varlen_attention(
            q,
            k,
            v,
            offsets,
            None,
            k_lens=lengths,
            scale=scale,
            causal=causal,
            sink=sink,
            window=window,
            round_probabilities=rounds,
            lse=False,
            bias=_for_kernel(bias, queries, keys),
            softcap=softcap,
        ).out
    elif cu_seqlens_q is not None:
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in (k, v))
        cu_seqlens_k = options.get("cu_seq_lens_k")
        out = varlen_attention(
            q,
            k,
            v,
            cu_seqlens_q,
            cu_seqlens_k,
            scale=scale,
            causal=causal,
            sink=sink,
            window=window,
            round_probabilities=rounds,
            softcap=softcap,
        ).out
    else:
        out = padded_attention(
            q,
            k,
            v,
            *_even_lengths(batch, queries, keys, causal, q.device),
            None,
            scale,
            causal,
            sink,
            window,
            rounds,
            softcap,
        )
    return out.view(batch, queries, heads, value_width)


_attend_outside_graph = torch.compiler.disable(_attend)


def _even_lengths(
    batch: int, queries: int, keys: int, causal: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    if causal and queries > 1:
        if keys < queries:
            raise UnsupportedError(
                "latenta: causal attention with more queries than keys needs its mask"
            )
        keys = queries  # Any further keys are the empty end of a static cache.
    return torch.arange(batch + 1, device=device) * queries, torch.full(
        (batch,), keys, device=device
    )


def _for_kernel(bias: Tensor, queries: int, keys: int) -> Tensor:
    """Returns a bias that broadcasts to the scores as [B or 1, H or 1, Q, K], with dense rows."""
    bias = bias.float() if bias.dtype == torch.float64 else bias
    bias = bias.expand(*(1, 1, *bias.shape[:-2])[-2:], queries, keys)
    return bias if bias.stride(3) == 1 else bias.contiguous()


def reading_of(mask: Tensor, shape: tuple[int, int, int], as_bias: bool) -> KeyRanges | Tensor:
    """Returns the mask as ranges of keys where it can be and may be, and otherwise as a bias."""
    if type(mask).__name__ == "LazyMask":
        lazy: Any = mask
        is_fresh = lazy.built is None and (len(mask), *mask.shape[2:]) == shape
        if is_fresh and not as_bias and (ranges := lazy.ranges) is not None:
            return ranges  # type: ignore[no-any-return]
        mask = lazy.values_of()
    known: tuple[Any, Snapshot, KeyRanges | Tensor] | None = (
        _readings.get(mask) if isinstance(mask, Tensor) else None
    )
    if known is None or known[0] != (shape, as_bias) or not known[1].matches(mask):
        reading = (not as_bias and read_ranges(mask, *shape)) or read_bias(mask, *shape)
        known = _readings[mask] = (shape, as_bias), Snapshot(mask), reading
    return known[2]


def _masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    sink: Tensor | None,
    rounds: bool,
    softcap: float | None,
    ranges: KeyRanges,
) -> Tensor:
    if ranges.order is not None:
        order = ranges.order[:, None, :, None]
        k, v = (x.gather(2, order.expand_as(x)) for x in (k, v))
    starts = ranges.starts
    if ranges.rows is not None:
        k, v, pitch = _side_by_side(k, v, len(starts))
        starts = starts + ranges.rows * pitch
    outs = [
        padded_attention(
            q,
            k,
            v,
            ranges.cu_seqlens_q,
            lengths,
            starts,
            scale,
            causal,
            sink,
            ranges.window,
            rounds,
            softcap,
        )
        for causal, lengths in ranges.lengths.items()
    ]
    # Each call leaves zeros in the rows of the other.
    return outs[0] if len(outs) == 1 else outs[0].add_(outs[1])


def _side_by_side(k: Tensor, v: Tensor, runs: int) -> tuple[Tensor, Tensor, int]:
    """Views in which every run finds all batch rows along the keys' axis, `pitch` keys apart."""
    batch, _, keys, _ = k.shape
    pitch = k.stride(0) // max(k.stride(2), 1)
    if batch > 1 and any(x.stride(0) != pitch * x.stride(2) for x in (k, v)):
        k, v = (x.new_empty(x.shape).copy_(x) for x in (k, v))
        pitch = k.shape[1] * keys
    length = (batch - 1) * pitch + keys
    k, v = (
        x.as_strided((runs, x.shape[1], length, x.shape[3]), (0, *x.stride()[1:])) for x in (k, v)
    )
    return k, v, pitch
