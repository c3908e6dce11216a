"""vllm-ascend's fused MLA preprocessing."""

import torch
from torch import Tensor

from latenta._core.arguments import require
from latenta._core.errors import UnsupportedError
from latenta.cache.nz import STRIP, check_strips
from latenta.cache.paged import LatentCache
from latenta.integrations.arguments import require_choice, require_dtype, shape_of
from latenta.integrations.ascend.weights import matrices_in
from latenta.ops import preprocess
from latenta.weights.mla import MLAWeights, RMSNorm
from latenta.weights.projections import (
    AnyProjection,
    Int8Projection,
    Projection,
    StaticInt8Projection,
)

OP = "mla_preprocess"
CACHE_MODES = None, "krope_ctkv", "kvcache", "nzcache", "int8_nzcache"
QUANT_MODES = None, "per_token_quant_symm", "per_tensor_quant_asymm", "no_quant"
EPS = 1e-6


def mla_preprocess(
    hiddenState: Tensor,
    wdqkv: Tensor,
    descale0: Tensor | None,
    gamma1: Tensor,
    beta1: Tensor | None,
    wuq: Tensor,
    descale1: Tensor | None,
    gamma2: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    wuk: Tensor,
    kv_cache: Tensor,
    kv_cache_rope: Tensor,
    slotmapping: Tensor,
    quant_scale0: Tensor | None,
    quant_offset0: Tensor | None,
    bias0: Tensor | None,
    quant_scale1: Tensor | None,
    quant_offset1: Tensor | None,
    bias1: Tensor | None,
    ctkv_scale: Tensor | None,
    q_nope_scale: Tensor | None,
    cache_mode: str | None,
    quant_mode: str | None,
    enable_inner_out: bool | None,
    q_out0: Tensor,
    kv_cache_out0: Tensor,
    q_out1: Tensor,
    kv_cache_out1: Tensor,
    inner_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Writes and returns its last five arguments. Names that end in 0 belong to `wdqkv`.

    Args:
        hiddenState: [T, D].
        wdqkv, wuq: NZ weights: of [C + R + Q, D], with the latent's, the rope's and the query's
            rows in turn; and of [H * (N + R), Q].
        descale0, descale1: float32 for each row, or int64 that holds those bits.
        gamma1, beta1, gamma2: The query norm's weight and bias, and the latent norm's weight.
        cos, sin: [T, R], or both None.
        wuk: [H, N, C].
        kv_cache, kv_cache_rope: Not used: `kv_cache_out0` and `kv_cache_out1` are written.
        cache_mode: "krope_ctkv" (None) for two plain caches; "kvcache" for one of C + R channels;
            "nzcache" for two in NZ; "int8_nzcache" for the same, with the latent as
            i8(c / `ctkv_scale`) and `q_out0` as i8(q * `q_nope_scale`).
        quant_mode: "per_token_quant_symm" (None); "per_tensor_quant_asymm", which alone reads
            `quant_scale*`, `quant_offset*` and `bias*`; or "no_quant", which leaves out `beta1`.
        q_out0, q_out1: [T, H, C] and [T, H, R]. With "kvcache", `q_out0` may take both.
        inner_out: [T, Q], the normalised query; written only with `enable_inner_out`.
    """
    if quant_mode == "per_token_quant_asymm":
        raise UnsupportedError(f"{OP}: quant_mode {quant_mode!r} has no arithmetic on Ascend")
    require_choice(OP, "cache_mode", cache_mode, CACHE_MODES)
    require_choice(OP, "quant_mode", quant_mode, QUANT_MODES)
    tokens, hidden = shape_of(OP, "hiddenState", hiddenState, "T, D")
    heads, nope, latent = shape_of(OP, "wuk", wuk, "H, N, C")
    (rank,) = shape_of(OP, "gamma1", gamma1, "Q")
    shape_of(OP, "gamma2", gamma2, "C", latent)
    shape_of(OP, "slotmapping", slotmapping, "T", tokens)
    dtype, has_codes = hiddenState.dtype, cache_mode == "int8_nzcache"
    cache = _cache(cache_mode, kv_cache_out0, kv_cache_out1, ctkv_scale, latent, dtype)
    rope = cache.rope_dim

    require(OP, Tensor, wdqkv=wdqkv, wuq=wuq, q_out0=q_out0)
    require_dtype(OP, dtype if quant_mode == "no_quant" else torch.int8, wdqkv=wdqkv, wuq=wuq)
    require_dtype(OP, dtype, wuk=wuk)
    kv_down, q_down = _projections(
        "0",
        matrices_in(OP, "wdqkv", wdqkv, hidden, latent + rope, rank),
        [latent + rope, rank],
        quant_mode,
        descale0,
        quant_scale0,
        quant_offset0,
        bias0,
    )
    rows = heads * (nope + rope)
    matrices = matrices_in(OP, "wuq", wuq, rank, rows)
    (q_up,) = _projections(
        "1", matrices, [rows], quant_mode, descale1, quant_scale1, quant_offset1, bias1
    )
    if quant_mode == "no_quant":
        beta1 = None
    elif beta1 is not None:
        shape_of(OP, "beta1", beta1, "Q", rank)
    weights = MLAWeights(
        heads=heads,
        scale=1.0,
        q_down=q_down,
        q_norm=RMSNorm(gamma1, beta1, EPS),
        q_up=q_up,
        kv_down=kv_down,
        kv_norm=RMSNorm(gamma2, None, EPS),
        kv_up=Projection(wuk.flatten(0, 1)),
        out=Projection(wuk.new_empty(hidden, 0)),
        pairing="none" if cos is None else "halves",
    )

    q, q_rope = q_out0, q_out1
    if cache_mode == "kvcache" and q.shape[-1:] == (latent + rope,):
        q, q_rope = q_out0[..., :latent], q_out0[..., latent:]
    shape_of(OP, "q_out0", q, "T, H, C", tokens, heads, latent)
    shape_of(OP, "q_out1", q_rope, "T, H, R", tokens, heads, rope)
    require_dtype(OP, cache.latent.dtype, q_out0=q)
    require_dtype(OP, dtype, q_out1=q_rope)
    if enable_inner_out:
        shape_of(OP, "inner_out", inner_out, "T, Q", tokens, rank)
        require_dtype(OP, dtype, inner_out=inner_out)
    preprocess.mla_preprocess(
        hiddenState,
        weights,
        _angles(cos, sin, tokens, rope),
        torch.arange(tokens, device=hiddenState.device),
        cache,
        slotmapping,
        q=q,
        q_rope=q_rope,
        q_inner=inner_out if enable_inner_out else None,
        q_factors=_numbers("q_nope_scale", q_nope_scale, heads).float() if has_codes else None,
        per_channel=True,
        ascend_rounding=True,
    )
    return q_out0, kv_cache_out0, q_out1, kv_cache_out1, inner_out


def _numbers(name: str, tensor: Tensor | None, count: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{OP}: {name} must be a Tensor in this mode, got {type(tensor).__name__}")
    if tensor.numel() != count:
        raise ValueError(f"{OP}: {name} must have {count} values, got shape {list(tensor.shape)}")
    return tensor.reshape(count)


def _angles(cos: Tensor | None, sin: Tensor | None, tokens: int, rope: int) -> Tensor | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        raise ValueError(f"{OP}: cos and sin must come together, got only one")
    shape_of(OP, "cos", cos, "T, R", tokens, rope)
    shape_of(OP, "sin", sin, "T, R", tokens, rope)
    return torch.cat([cos, sin], 1)


def _projections(
    digit: str,
    matrices: list[Tensor],
    rows: list[int],
    mode: str | None,
    descale: Tensor | None,
    scale: Tensor | None,
    offset: Tensor | None,
    bias: Tensor | None,
) -> list[AnyProjection]:
    """Those of one NZ weight, whose tensors' names end in `digit`."""
    if mode == "no_quant":
        return [Projection(matrix) for matrix in matrices]
    descale = _numbers(f"descale{digit}", descale, sum(rows))
    if descale.dtype == torch.int64:  # The low half of each
        descale = descale.contiguous().view(torch.float32)[::2]
    require_dtype(OP, torch.float32, **{f"descale{digit}": descale})
    if mode != "per_tensor_quant_asymm":
        return [Int8Projection(*pair) for pair in zip(matrices, descale.split(rows), strict=True)]
    scale = _numbers(f"quant_scale{digit}", scale, 1).float()
    offset = _numbers(f"quant_offset{digit}", offset, 1).float()
    bias = _numbers(f"bias{digit}", bias, sum(rows))
    require_dtype(OP, torch.int32, **{f"bias{digit}": bias})
    parts = zip(matrices, descale.split(rows), bias.split(rows), strict=True)
    return [StaticInt8Projection(matrix, own, scale, offset, sums) for matrix, own, sums in parts]


def _pages(name: str, cache: Tensor, dtype: torch.dtype, nz: bool) -> Tensor:
    """As [pages, P, width], however the bytes are declared."""
    require(OP, Tensor, **{name: cache})
    require_dtype(OP, dtype, **{name: cache})
    if cache.dim() == 5 and nz and cache.shape[1] == 1:
        cache = cache[:, 0]
    if cache.dim() == 4 and cache.shape[2] == 1:
        cache = cache[:, :, 0]
    elif cache.dim() == 4 and nz and cache.shape[3] * dtype.itemsize == STRIP:
        pages, strips, rows, run = cache.shape
        if cache[:1].is_contiguous():
            cache = cache.view(pages, rows, strips * run)
    if cache.dim() != 3:
        forms = (
            "[pages, P, width] or [pages, P, 1, width]"
            + nz * ", or dense [pages, strips, P, 32 bytes]"
        )
        raise ValueError(f"{OP}: {name} must have shape {forms}, got {list(cache.shape)}")
    if nz:
        check_strips(OP, name, cache)
    return cache


def _cache(
    mode: str | None,
    first: Tensor,
    second: Tensor,
    scale: Tensor | None,
    latent: int,
    dtype: torch.dtype,
) -> LatentCache:
    nz, has_codes = mode in ("nzcache", "int8_nzcache"), mode == "int8_nzcache"
    latents = _pages("kv_cache_out0", first, torch.int8 if has_codes else dtype, nz)
    if mode == "kvcache":
        latents, ropes = latents[..., :latent], latents[..., latent:]
    else:
        ropes = _pages("kv_cache_out1", second, dtype, nz)
    shape_of(OP, "kv_cache_out0", latents, "pages, P, C", None, None, latent)
    shape_of(OP, "kv_cache_out1", ropes, "pages, P, R", *latents.shape[:2])
    scale = _numbers("ctkv_scale", scale, 1).float() if has_codes else None
    return LatentCache(latents, ropes, scale, static_scale=has_codes, nz=nz)
