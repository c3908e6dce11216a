"""mla_preprocess, project and bmm_transpose, in each form of weights, beside their peers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

import latenta
from latenta import LatentCache, MLAWeights, PreparedWeights
from latenta.bench import peers
from latenta.bench.case import Call, Case, Race, Work, copies_of, rotating
from latenta.bench.machine import rotation_bytes
from latenta.bench.peers import Linear
from latenta.models.synthetic import V2_LITE, V3, LayerShape, Random

OWN, UNPREPARED = "latenta bf16", "latenta, not prepared"
_PROJECTIONS = ("q_down", "q_up", "kv_down")


def preprocess_weights(weights: MLAWeights) -> int:
    """How many weights `mla_preprocess` reads."""
    matrices = [part.weight for part in (weights.q_down, weights.q_up, weights.kv_down) if part]
    absorbed = weights.heads * weights.nope_dim * weights.latent_dim
    return sum(matrix.numel() for matrix in matrices) + absorbed


def _plain_steps(weights: MLAWeights) -> dict[str, Linear]:
    parts = {name: part for name in _PROJECTIONS if (part := getattr(weights, name))}
    steps: dict[str, Linear] = {x: partial(linear, weight=parts[x].weight) for x in parts}
    return steps | {"absorb": lambda x: torch.bmm(x.transpose(0, 1), weights.w_uk).transpose(0, 1)}


def unfused(
    hidden: Tensor,
    angles: Tensor,
    rows: Tensor,
    slots: Tensor,
    weights: MLAWeights,
    steps: Mapping[str, Linear] | None = None,
) -> tuple[Tensor, Tensor]:
    """The absorbed form, in the weights' dtype; `rows` is the cache as [slots, C + R]."""
    x = inner = hidden.to(weights.dtype)
    steps = steps or _plain_steps(weights)
    turns = torch.complex(*angles.chunk(2, dim=1))[:, None]

    def rotate(pairs: Tensor) -> Tensor:
        turned = torch.view_as_complex(pairs.float().unflatten(-1, (-1, 2))) * turns
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)

    def normalise(values: Tensor, norm: latenta.RMSNorm) -> Tensor:
        return rms_norm(values, norm.weight.shape, norm.weight, norm.eps)

    if weights.q_norm:
        inner = normalise(steps["q_down"](x), weights.q_norm)
    q = steps["q_up"](inner).unflatten(1, (weights.heads, -1))
    latent, rope = steps["kv_down"](x).split(weights.latent_dim, dim=1)
    row = torch.cat([normalise(latent, weights.kv_norm), rotate(rope[:, None])[:, 0]], dim=1)
    rows[slots] = row.to(rows.dtype)
    return steps["absorb"](q[..., : weights.nope_dim]), rotate(q[..., weights.nope_dim :])


def _library_peers(
    pack: Callable[[str], Any], size: int, call: Callable[[Any], Tensor]
) -> dict[str, Call]:
    """Each library that can `pack` the weights, rotating through copies that it has packed."""
    return {
        library: rotating(call, [first, *(pack(library) for _ in range(rotation_bytes() // size))])
        for library in peers.LINEARS
        if (first := pack(library)) is not None
    }


def _own_paths(
    call: Callable[[MLAWeights], Tensor], plain: MLAWeights, weights: MLAWeights, count: int
) -> tuple[Call, dict[str, Call]]:
    """latenta on prepared weights; and beside it, not prepared and in bfloat16."""

    def path(first: MLAWeights, prepares: bool) -> Call:
        def copy(each: MLAWeights) -> MLAWeights:
            return PreparedWeights(each).release() if prepares else each.map(Tensor.clone)

        size = count * first.q_up.weight.itemsize
        return rotating(call, copies_of(copy(first), size, lambda _: copy(first)))

    beside = {UNPREPARED: path(weights, False)} if plain.q_up.weight.is_cpu else {}
    return path(weights, True), beside | ({} if weights is plain else {OWN: path(plain, True)})


def _in_form(plain: MLAWeights, form: str | None, hidden: Tensor) -> MLAWeights:
    calibration = hidden if form == "int8_static" else None
    return plain if form is None else plain.quantize(form, calibration=calibration)


def preprocess(
    shape: LayerShape, tokens: int, device: str = "cpu", form: str | None = None
) -> Race:
    random = Random(device=device)
    plain, hidden = random.weights(shape._replace(value=0)), random.normal(tokens, shape.hidden)
    weights, count = _in_form(plain, form, hidden), preprocess_weights(plain)
    size, integers = count * weights.q_up.weight.itemsize, weights.q_up.weight.dtype == torch.int8
    cos_sin = latenta.rope_table(tokens, shape.rope, device=device)
    positions, w_uk = torch.arange(tokens, device=device), weights.w_uk
    rows = random.normal(-(-tokens // 64) * 64, shape.latent + shape.rope)
    cache = LatentCache.from_packed(rows.unflatten(0, (-1, 64)))
    slots = random.permutation(len(rows))[:tokens].long()

    def ours(each: MLAWeights) -> Tensor:
        return latenta.mla_preprocess(hidden, each, cos_sin, positions, cache, slots).q

    def peer(each: MLAWeights, steps: Mapping[str, Linear] | None = None) -> Tensor:
        return unfused(hidden, cos_sin[positions], rows, slots, each, steps)[0].to(hidden.dtype)

    def pack(library: str) -> dict[str, Any] | None:
        parts = {name: part for name in _PROJECTIONS if (part := getattr(weights, name))}
        steps = {name: peers.LINEARS[library](part, tokens) for name, part in parts.items()}
        return None if None in steps.values() else steps | {"absorb": peers.by_head(library, w_uk)}

    in_pytorch, compiled = {}, {}
    if form is None:
        copies = copies_of(plain, size, lambda each: each.map(Tensor.clone))
        in_pytorch["fp32 weights"] = rotating(peer, [x.map(Tensor.float) for x in copies])
        compiled["compiled bf16"] = rotating(torch.compile(peer, dynamic=False), copies)
        if device != "cpu":
            in_pytorch["bf16"] = rotating(peer, copies)
    activations = tokens * (shape.hidden + (shape.heads + 1) * (shape.latent + shape.rope))
    absorbing = 2 * tokens * w_uk.numel() if integers else 0
    prepared, beside = _own_paths(ours, plain, weights, count)
    return Race(
        prepared,
        in_pytorch,
        Work(2 * tokens * count, size + 2 * activations, unquantised_flops=absorbing),
        torch.int8 if integers else torch.bfloat16,
        compilable=compiled,
        optional=_library_peers(pack, size, partial(peer, plain)) if device == "cpu" else {},
        beside=beside,
        lossy=form is not None,
    )


def projection(tokens: int, form: str | None) -> Race:
    """DeepSeek-V3's q_up, from 1,536 inputs to 24,576 outputs."""
    random = Random()
    plain = random.weights(V3._replace(hidden=8, latent=8, value=0))
    x = random.normal(tokens, V3.query_rank or 0)
    weights = _in_form(plain, form, x)
    matrix = weights.q_up.weight
    prepared, beside = _own_paths(
        lambda each: latenta.project(x, each.q_up), plain, weights, matrix.numel()
    )
    return Race(
        prepared,
        {},
        Work(2 * tokens * matrix.numel(), matrix.nbytes + x.nbytes + 2 * tokens * len(matrix)),
        torch.int8 if matrix.dtype == torch.int8 else torch.bfloat16,
        optional=_library_peers(
            lambda name: peers.LINEARS[name](weights.q_up, tokens), matrix.nbytes, lambda f: f(x)
        ),
        beside=beside,
        lossy=form is not None,
    )


def bmm(tokens: int, dense_along_k: bool, device: str = "cpu") -> Race:
    random, heads, depth, width = Random(device=device), 128, 512, 128
    a = random.normal(tokens, heads, depth)
    b = (
        random.normal(heads, width, depth).mT
        if dense_along_k
        else random.normal(heads, depth, width)
    )
    copies = copies_of(b, b.nbytes, Tensor.clone)

    def peer(each: Tensor) -> Tensor:
        out = torch.bmm(a.to(each.dtype).transpose(0, 1), each).transpose(0, 1)
        return out.to(a.dtype, memory_format=torch.contiguous_format).contiguous()

    optional = {}
    if device == "cpu" and peers.has_sglang():
        packed = [peers.by_head(peers.SGLANG, each) for each in copies]
        optional[peers.SGLANG] = rotating(lambda call: call(a), packed)
    ours = partial(latenta.bmm_transpose, a)
    return Race(
        rotating(ours, [latenta.prepare_bmm(each) for each in copies]),
        {
            "bf16 bmm": rotating(peer, copies),
            "fp32 weights": rotating(peer, [each.float() for each in copies]),
        },
        Work(2 * tokens * b.numel(), b.nbytes + a.nbytes + 2 * tokens * heads * width),
        optional=optional,
        beside={UNPREPARED: rotating(ours, copies)} if device == "cpu" else {},
    )


def label_of(form: str | None) -> str:
    return "" if form is None else f" weights={form}"


FORMS = (None, "fp8", "int8", "int8_static")
_TOKENS = (1, 8, 128, 2048)

CASES = [
    *(
        Case(
            f"mla_preprocess {name} T={tokens}{label_of(form)}",
            partial(preprocess, shape, tokens, form=form),
        )
        for name, shape in (("V3", V3), ("V2-Lite", V2_LITE))
        for form in FORMS
        for tokens in _TOKENS[: 3 if form == "int8_static" else 4]
    ),
    *(
        Case(f"project T={tokens}{label_of(form)}", partial(projection, tokens, form))
        for form in FORMS[:3]
        for tokens in sorted(_TOKENS + (2, 4, 6, 16) * (form == "fp8"))
    ),
    *(
        Case(f"bmm_transpose T={tokens} dense={axis}", partial(bmm, tokens, axis == "K"))
        for axis in "NK"
        for tokens in (1, 32, 512)
    ),
]
