"""mla_preprocess and bmm_transpose, beside their PyTorch forms."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

import latenta
from latenta import LatentCache, MLAWeights
from latenta.bench.case import Case, Race, Work, copies_of, rotating
from latenta.models.synthetic import V2_LITE, V3, LayerShape, Random


def preprocess_weights(weights: MLAWeights) -> int:
    """How many weights `mla_preprocess` reads."""
    matrices = [part.weight for part in (weights.q_down, weights.q_up, weights.kv_down) if part]
    return sum(matrix.numel() for matrix in [*matrices, weights.w_uk])


def unfused(
    hidden: Tensor, angles: Tensor, rows: Tensor, slots: Tensor, weights: MLAWeights
) -> tuple[Tensor, Tensor]:
    """The absorbed form, in the weights' dtype; `rows` is the cache as [slots, C + R]."""
    x = inner = hidden.to(weights.dtype)
    turns = torch.complex(*angles.chunk(2, dim=1))[:, None]

    def rotate(pairs: Tensor) -> Tensor:
        turned = torch.view_as_complex(pairs.float().unflatten(-1, (-1, 2))) * turns
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)

    def normalise(values: Tensor, norm: latenta.RMSNorm) -> Tensor:
        return rms_norm(values, norm.weight.shape, norm.weight, norm.eps)

    if weights.q_down and weights.q_norm:
        inner = normalise(linear(x, weights.q_down.weight), weights.q_norm)
    q = linear(inner, weights.q_up.weight).unflatten(1, (weights.heads, -1))
    latent, rope = linear(x, weights.kv_down.weight).split(weights.latent_dim, dim=1)
    row = torch.cat([normalise(latent, weights.kv_norm), rotate(rope[:, None])[:, 0]], dim=1)
    rows[slots] = row.to(rows.dtype)
    q_latent = torch.bmm(q[..., : weights.nope_dim].transpose(0, 1), weights.w_uk)
    return q_latent.transpose(0, 1), rotate(q[..., weights.nope_dim :])


def preprocess(shape: LayerShape, tokens: int, device: str = "cpu") -> Race:
    random = Random(device=device)
    weights = random.weights(shape._replace(value=0))
    count = preprocess_weights(weights)
    copies = copies_of(weights, 2 * count, lambda each: each.map(Tensor.clone))
    widened = [each.map(Tensor.float) for each in copies]
    hidden = random.normal(tokens, shape.hidden)
    cos_sin = latenta.rope_table(tokens, shape.rope, device=device)
    positions = torch.arange(tokens, device=device)
    rows = random.normal(-(-tokens // 64) * 64, shape.latent + shape.rope)
    cache = LatentCache.from_packed(rows.unflatten(0, (-1, 64)))
    slots = random.permutation(len(rows))[:tokens].long()

    def ours(each: MLAWeights) -> Tensor:
        return latenta.mla_preprocess(hidden, each, cos_sin, positions, cache, slots).q

    def peer(each: MLAWeights) -> Tensor:
        return unfused(hidden, cos_sin[positions], rows, slots, each)[0].to(hidden.dtype)

    activations = tokens * (shape.hidden + (shape.heads + 1) * (shape.latent + shape.rope))
    return Race(
        rotating(ours, copies),
        {"bf16": rotating(peer, copies), "fp32 weights": rotating(peer, widened)},
        Work(2 * tokens * count, 2 * (count + activations)),
        compilable={"compiled bf16": rotating(torch.compile(peer, dynamic=False), copies)},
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

    return Race(
        rotating(lambda each: latenta.bmm_transpose(a, each), copies),
        {
            "bf16 bmm": rotating(peer, copies),
            "fp32 weights": rotating(peer, [each.float() for each in copies]),
        },
        Work(2 * tokens * b.numel(), b.nbytes + a.nbytes + 2 * tokens * heads * width),
    )


CASES = [
    *(
        Case(f"mla_preprocess {name} T={tokens}", partial(preprocess, shape, tokens))
        for name, shape in (("V3", V3), ("V2-Lite", V2_LITE))
        for tokens in (1, 8, 128, 2048)
    ),
    *(
        Case(f"bmm_transpose T={tokens} dense={axis}", partial(bmm, tokens, axis == "K"))
        for axis in "NK"
        for tokens in (1, 32, 512)
    ),
]
