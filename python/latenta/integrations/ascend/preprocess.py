"""vllm-ascend's fused MLA preprocessing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import (
    VALUE_DTYPES,
    Renamed,
    allow,
    require,
    require_choice,
    require_dtype,
    require_one_device,
    shape_of,
)
from latenta._core.errors import UnsupportedError
from latenta.backends.dispatch import ENTRIES
from latenta.backends.flattening import unchecked
from latenta.cache.paged import LatentCache
from latenta.cache.strips import STRIP, check_strips
from latenta.integrations.ascend.weights import check_nz, matrices_in
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm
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

# The operator's names for the arguments
_NAMES = {
    "hidden": "hiddenState",
    "the cache": "kv_cache_out0",
    "cache.latent": "kv_cache_out0",
    "cache.rope": "kv_cache_out1",
    "weights.q_down": "wdqkv",
    "weights.kv_down": "wdqkv",
    "weights.q_up": "wuq",
    "weights.kv_up": "wuk",
    "weights.q_norm": "gamma1",
    "weights.q_norm.bias": "beta1",
    "weights.kv_norm": "gamma2",
    "cos_sin": "cos and sin",
    "slots": "slotmapping",
    "q": "q_out0",
    "q_rope": "q_out1",
    "q_inner": "inner_out",
}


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
    allow(OP, bool, enable_inner_out=enable_inner_out)
    require_one_device(
        OP,
        hiddenState=hiddenState,
        wdqkv=wdqkv,
        wuq=wuq,
        wuk=wuk,
        gamma1=gamma1,
        beta1=beta1,
        gamma2=gamma2,
        descale0=descale0,
        descale1=descale1,
        bias0=bias0,
        bias1=bias1,
        quant_scale0=quant_scale0,
        quant_scale1=quant_scale1,
        quant_offset0=quant_offset0,
        quant_offset1=quant_offset1,
        ctkv_scale=ctkv_scale,
        q_nope_scale=q_nope_scale,
        cos=cos,
        sin=sin,
        slotmapping=slotmapping,
        q_out0=q_out0,
        q_out1=q_out1,
        kv_cache_out0=kv_cache_out0,
        kv_cache_out1=kv_cache_out1,
        inner_out=inner_out if enable_inner_out else None,
    )
    plan = _plan(
        hiddenState,
        wdqkv,
        gamma1,
        wuq,
        gamma2,
        wuk,
        kv_cache_out0,
        kv_cache_out1,
        cache_mode,
        quant_mode,
    )
    _check_tokens(
        hiddenState,
        slotmapping,
        cos,
        sin,
        q_out0,
        q_out1,
        plan,
    )
    if enable_inner_out:
        shape_of(OP, "inner_out", inner_out, "T, Q", len(hiddenState), plan.rank)
    keys, rank, rows = plan.latent + plan.rope, plan.rank, plan.query_rows
    down = matrices_in(wdqkv, plan.hidden, keys, rank)
    (up,) = matrices_in(wuq, rank, rows)
    kv_down: AnyProjection
    q_down: AnyProjection
    q_up: AnyProjection
    if quant_mode == "no_quant":
        kv_down, q_down, q_up, beta1 = (
            Projection(down[0]),
            Projection(down[1]),
            Projection(up),
            None,
        )
    else:
        is_static = quant_mode == "per_tensor_quant_asymm"
        both = _int8(
            "0", wdqkv, keys + rank, is_static, descale0, quant_scale0, quant_offset0, bias0
        )
        kv_down, q_down = (
            _of_rows(both, down[0], slice(keys)),
            _of_rows(both, down[1], slice(keys, None)),
        )
        q_up = _int8("1", up, rows, is_static, descale1, quant_scale1, quant_offset1, bias1)
        if beta1 is not None:
            shape_of(OP, "beta1", beta1, "Q", rank)

    latents = kv_cache_out0.view(plan.latents)
    if plan.has_one_cache:
        latents, ropes = latents[..., : plan.latent], latents[..., plan.latent :]
    else:
        ropes = kv_cache_out1.view(plan.ropes)
    q, q_rope, static_scale, factors = q_out0, q_out1, None, None
    if plan.has_one_cache and q.shape[2] == keys:
        q, q_rope = q_out0[..., : plan.latent], q_out0[..., plan.latent :]
    if cache_mode == "int8_nzcache":
        static_scale = _numbers("ctkv_scale", ctkv_scale, 1).float()
        factors = _numbers("q_nope_scale", q_nope_scale, plan.heads).float()
    tokens = hiddenState.shape[0]
    angles = None if cos is None or sin is None else torch.cat([cos, sin], 1)
    # The operator checks these, and reads neither `out` nor the rows of `kv_up` that hold W_uv.
    weights = unchecked(
        MLAWeights,
        heads=plan.heads,
        scale=None,
        q_down=q_down,
        q_norm=RMSNorm(gamma1, beta1, EPS),
        q_up=q_up,
        kv_down=kv_down,
        kv_norm=RMSNorm(gamma2, None, EPS),
        kv_up=Projection(wuk.flatten(0, 1)),
        out=None,
        pairing="none" if angles is None else "halves",
    )
    cache = unchecked(
        LatentCache,
        latent=latents,
        rope=ropes,
        scale=static_scale,
        static_scale=static_scale is not None,
        nz=plan.nz,
    )
    inner = inner_out if enable_inner_out else hiddenState.new_empty(tokens, rank)
    with Renamed(OP, _NAMES):
        ENTRIES[OP](
            (q, q_rope, inner, latents, ropes),
            hidden=hiddenState,
            weights=weights,
            cos_sin=angles,
            positions=torch.arange(tokens, device=q.device),
            cache=cache,
            slots=slotmapping,
            query_scale=None,
            absorb=True,
            q=q,
            q_rope=q_rope,
            q_inner=inner,
            q_factors=factors,
            per_channel=True,
            ascend_rounding=True,
        )
    return q_out0, kv_cache_out0, q_out1, kv_cache_out1, inner_out


class _Plan(NamedTuple):
    hidden: int
    rank: int
    heads: int
    latent: int
    rope: int
    query_rows: int
    latents: torch.Size  # As [pages, P, width]
    ropes: torch.Size
    stored: torch.dtype  # Of the latent, and of the query that meets it
    has_one_cache: bool
    nz: bool


def _plan(
    x: Tensor,
    wdqkv: Tensor,
    gamma1: Tensor,
    wuq: Tensor,
    gamma2: Tensor,
    wuk: Tensor,
    first: Tensor,
    second: Tensor,
    cache_mode: str | None,
    quant_mode: str | None,
) -> _Plan:
    """Checks the weights and the caches."""
    if isinstance(quant_mode, str) and quant_mode == "per_token_quant_asymm":
        raise UnsupportedError(f"{OP}: quant_mode {quant_mode!r} has no arithmetic on Ascend")
    require_choice(OP, "cache_mode", cache_mode, CACHE_MODES)
    require_choice(OP, "quant_mode", quant_mode, QUANT_MODES)
    hidden = shape_of(OP, "hiddenState", x, "T, D")[1]
    require_dtype(OP, VALUE_DTYPES, hiddenState=x)
    heads, nope, latent = shape_of(OP, "wuk", wuk, "H, N, C")
    (rank,) = shape_of(OP, "gamma1", gamma1, "Q")
    shape_of(OP, "gamma2", gamma2, "C", latent)

    nz, is_one = cache_mode in ("nzcache", "int8_nzcache"), cache_mode == "kvcache"
    stored = torch.int8 if cache_mode == "int8_nzcache" else x.dtype
    latents = _pages("kv_cache_out0", first, stored, nz)
    ropes = latents[..., latent:] if is_one else _pages("kv_cache_out1", second, x.dtype, nz)
    shape_of(
        OP,
        "kv_cache_out0",
        latents[..., :latent] if is_one else latents,
        "pages, P, C",
        None,
        None,
        latent,
    )
    rope = shape_of(OP, "kv_cache_out1", ropes, "pages, P, R", *latents.shape[:2])[2]

    require(OP, Tensor, wdqkv=wdqkv, wuq=wuq)
    require_dtype(OP, x.dtype if quant_mode == "no_quant" else torch.int8, wdqkv=wdqkv, wuq=wuq)
    require_dtype(OP, x.dtype, wuk=wuk)
    check_nz(OP, "wdqkv", wdqkv, latent + rope + rank, hidden)
    check_nz(OP, "wuq", wuq, rows := heads * (nope + rope), rank)
    caches = latents.shape, ropes.shape
    return _Plan(hidden, rank, heads, latent, rope, rows, *caches, stored, is_one, nz)


def _check_tokens(
    x: Tensor,
    slots: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    q: Tensor,
    q_rope: Tensor,
    plan: _Plan,
) -> None:
    """Checks what has a row for each token."""
    tokens = len(x)
    shape_of(OP, "slotmapping", slots, "T", tokens)
    if (cos is None) != (sin is None):
        raise ValueError(f"{OP}: cos and sin must come together, got only one")
    for name, angles in (("cos", cos), ("sin", sin)):
        if angles is not None:
            shape_of(OP, name, angles, "T, R", tokens, plan.rope)
    require_dtype(OP, VALUE_DTYPES, cos=cos, sin=sin)
    width = shape_of(OP, "q_out0", q, "T, H, C", tokens, plan.heads)[2]
    require_dtype(OP, plan.stored, q_out0=q)
    if not (plan.has_one_cache and width == plan.latent + plan.rope):
        shape_of(OP, "q_out0", q, "T, H, C", tokens, plan.heads, plan.latent)
        shape_of(OP, "q_out1", q_rope, "T, H, R", tokens, plan.heads, plan.rope)
        require_dtype(OP, x.dtype, q_out1=q_rope)


def _numbers(
    name: str, tensor: Tensor | None, count: int, dtype: torch.dtype | None = None
) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{OP}: {name} must be a Tensor in this mode, got {type(tensor).__name__}")
    if tensor.numel() != count:
        raise ValueError(f"{OP}: {name} must have {count} values, got shape {list(tensor.shape)}")
    if dtype == torch.float32 and tensor.dtype == torch.int64:  # The low half of each
        return tensor.contiguous().view(count).view(dtype)[::2]
    if dtype is not None:
        require_dtype(OP, dtype, **{name: tensor})
    elif tensor.dtype == torch.bool or tensor.is_complex():
        raise TypeError(f"{OP}: {name} must hold real numbers, got {tensor.dtype}")
    return tensor if tensor.dim() == 1 else tensor.reshape(count)


def _int8(
    digit: str,
    weight: Tensor,
    rows: int,
    is_static: bool,
    descale: Tensor | None,
    scale: Tensor | None,
    offset: Tensor | None,
    bias: Tensor | None,
) -> Int8Projection | StaticInt8Projection:
    """Returns an NZ weight with its scales, whose names end in `digit`."""
    descale = _numbers(f"descale{digit}", descale, rows, torch.float32)
    if not is_static:
        return Int8Projection(weight, descale)
    return StaticInt8Projection(
        weight,
        descale,
        _numbers(f"quant_scale{digit}", scale, 1).float(),
        _numbers(f"quant_offset{digit}", offset, 1).float(),
        _numbers(f"bias{digit}", bias, rows, torch.int32),
    )


def _of_rows(whole: Any, weight: Tensor, rows: slice) -> AnyProjection:
    if isinstance(whole, Int8Projection):
        return Int8Projection(weight, whole.scale[rows])
    scalars = whole.input_scale, whole.input_offset
    return StaticInt8Projection(weight, whole.scale[rows], *scalars, whole.int_bias[rows])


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
