"""mrope, beside its PyTorch forms."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor

import latenta
from latenta import HeadNorm, reference
from latenta.bench.case import Call, Case, Race, Work, copies_of, rotating
from latenta.models.synthetic import Random

HEADS, KV_HEADS, WIDTH = 28, 4, 128

Form = Callable[..., None]


def as_in_models(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    sections: tuple[int, ...],
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """Out of place and in the heads' own dtype, as model code does it."""
    angles = cos_sin[positions].unflatten(2, (2, -1))
    if interleaved:
        chosen = angles[0]
        for row in (1, 2):
            chosen[..., row : 3 * sections[row] : 3] = angles[row, ..., row : 3 * sections[row] : 3]
    else:
        chosen = torch.cat(
            [part[row] for row, part in enumerate(angles.split(list(sections), 3))], 2
        )
    cos, sin = torch.cat([chosen, chosen], 2).to(q.dtype).split(1, 1)
    q, k = (
        x * cos + torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], 2) * sin for x in (q, k)
    )
    return q, k


def mrope(tokens: int, interleaved: bool, device: str = "cpu") -> Race:
    random = Random(device=device)
    heads = random.normal(tokens, HEADS + KV_HEADS, WIDTH)
    cos_sin = latenta.rope_table(max(tokens, 3), WIDTH, theta=1e6, device=device)
    positions = torch.stack([random.permutation(len(cos_sin))[:tokens] for _ in range(3)]).long()
    sections = (24, 20, 20) if interleaved else (16, 24, 24)

    def over_copies(call: Callable[[Tensor, Tensor], Tensor]) -> Call:
        # Each contender turns copies of its own. One token comes from the projection, in cache.
        copies = (
            copies_of(heads.clone(), heads.nbytes, Tensor.clone) if tokens > 1 else [heads.clone()]
        )
        return rotating(lambda each: call(*each), [(x[:, :HEADS], x[:, HEADS:]) for x in copies])

    def in_place(form: Form) -> Call:
        def call(q: Tensor, k: Tensor) -> Tensor:
            form(q, k, positions, cos_sin, sections=sections, interleave_sections=interleaved)
            return q

        return over_copies(call)

    def out_of_place(form: Callable[..., tuple[Tensor, Tensor]]) -> Call:
        return over_copies(lambda q, k: form(q, k, positions, cos_sin, sections, interleaved)[0])

    return Race(
        in_place(latenta.mrope),
        {"eager": out_of_place(as_in_models), "eager reference": in_place(reference.mrope)},
        Work(3 * heads.numel(), 2 * heads.nbytes + tokens * WIDTH * 4, copies=True, in_place=True),
        dtype=torch.float32,
        compilable={
            "compiled": out_of_place(torch.compile(as_in_models, dynamic=False)),
            "compiled reference": in_place(torch.compile(reference.mrope, dynamic=False)),
        },
        shown=("eager",) if tokens == 1 else (),
    )


def normed_as_in_models(
    heads: tuple[Tensor, Tensor], norm: HeadNorm, cos: Tensor, sin: Tensor
) -> list[Tensor]:
    results, turned = [], cos.shape[2]
    for x in heads:
        wide = x.float()
        wide = wide * (wide.square().mean(2, keepdim=True) + norm.eps).rsqrt()
        assert norm.weight is not None
        normed = (wide * (norm.offset + norm.weight.float())).to(x.dtype)
        first, second = normed[..., :turned].chunk(2, 2)
        front = normed[..., :turned] * cos + torch.cat([-second, first], 2) * sin
        results.append(torch.cat([front, normed[..., turned:]], 2))
    return results


def norm_rope(tokens: int, heads: int, kv_heads: int, width: int, turned: int) -> Race:
    """Both sides get each token's angles, as a model's layers do."""
    random = Random()
    both, norm = random.normal(tokens, heads + kv_heads, width), random.head_norm(width)
    positions, cos_sin = torch.arange(tokens), latenta.rope_table(tokens + 5, turned)[5:]
    cos, sin = (x.repeat(1, 2)[:, None].to(both.dtype) for x in cos_sin.chunk(2, 1))

    def over_copies(call: Callable[[tuple[Tensor, Tensor]], Tensor]) -> Call:
        first = both[:, :heads].clone(), both[:, heads:].clone()
        return rotating(call, copies_of(first, both.nbytes, deepcopy) if tokens > 1 else [first])

    def fused(own: tuple[Tensor, Tensor]) -> Tensor:
        latenta.mrope(own[0], own[1], positions, cos_sin, q_norm=norm, k_norm=norm)
        return own[0]

    def steps(form: Callable[..., list[Tensor]]) -> Call:
        return over_copies(lambda own: form(own, norm, cos, sin)[0])

    return Race(
        over_copies(fused),
        {"eager": steps(normed_as_in_models)},
        Work(7 * both.numel(), 2 * both.nbytes + cos_sin.nbytes, copies=True),
        dtype=torch.float32,
        compilable={"compiled": steps(torch.compile(normed_as_in_models, dynamic=False))},
    )


def cases(sizes: tuple[int, ...], device: str) -> list[Case]:
    return [
        Case(f"mrope T={tokens} {order}", partial(mrope, tokens, order == "interleaved", device))
        for tokens in sizes
        for order in ("chunks", "interleaved")
    ]


CASES = [
    *cases((1, 4096), "cpu"),
    *(
        Case(f"mrope T={tokens} norms {name}", partial(norm_rope, tokens, *shape))
        for tokens in (1, 4096)
        for name, shape in {"qwen3-vl": (32, 8, 128, 128), "qwen3.5": (16, 4, 256, 64)}.items()
    ),
]
