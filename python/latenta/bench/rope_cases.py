"""mrope, beside its PyTorch forms."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import latenta
from latenta import reference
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


def cases(sizes: tuple[int, ...], device: str) -> list[Case]:
    return [
        Case(f"mrope T={tokens} {order}", partial(mrope, tokens, order == "interleaved", device))
        for tokens in sizes
        for order in ("chunks", "interleaved")
    ]


CASES = cases((1, 4096), "cpu")
