import inspect

import pytest
import torch

import latenta
from latenta.integrations import aiter
from latenta.models.synthetic import Random
from latenta.weights.quantization import LARGEST, narrow
from support import INF, assert_accurate, offsets

pytestmark = pytest.mark.usefixtures("backend")

attention = aiter.flash_attn_varlen_func
product = aiter.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant


def test_the_signatures_are_aiters():
    def text(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(x.name + f"={x.default}" * (x.default is not x.empty) for x in parameters)

    assert text(attention) == (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p=0.0 "
        "softmax_scale=None causal=False window_size=(-1, -1) bias=None alibi_slopes=None "
        "deterministic=False "
        "return_lse=False return_attn_probs=False block_table=None out=None sink=None config=None "
        "round_probabilities=True"
    )
    assert text(product) == (
        "X WQ w_scale group_size=128 bias=None dtype=torch.bfloat16 splitK=None YQ=None "
        "transpose_bm=False transpose_bm_in=False config=None"
    )


def by_hand(q, k, v, causal, left, sink):
    scores = torch.einsum("ihd,jhd->ihj", q.double(), k.double().repeat_interleave(2, 1)) / 48**0.5
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    hidden = (causal & (ahead > 0)) | ((left > 0) & (ahead < -left))
    scores = scores.masked_fill(hidden[:, None], -INF)
    lse = torch.cat([scores, sink.double().expand(len(q), -1)[..., None]], 2).logsumexp(2)
    weights = (scores - lse[..., None]).exp().nan_to_num(0)
    out = torch.einsum("ihj,jhd->ihd", weights, v.double().repeat_interleave(2, 1))
    return out, lse.masked_fill(causal & hidden.all(1, keepdim=True), 0)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("left", "has_sink", "spare"), [(-1, False, 0), (0, True, 0), (6, False, 3), (6, True, 0)]
)
def test_attention(kernels, causal, left, has_sink, spare):
    random, queries, keys = Random(), [20, 0, 9], [31, 4, 5]
    q, k, v = (
        random.normal(29 + spare, 4, 48),
        random.normal(40 + spare, 2, 48),
        random.normal(40 + spare, 2, 32),
    )
    sink = random.normal(4) if has_sink else torch.full((4,), -INF)
    options = {"causal": causal, "window_size": (left, -1), "sink": sink if has_sink else None}
    inputs = q, k, v, offsets(queries), offsets(keys), 20, 31
    out, lse = attention(*inputs, **options, return_lse=True, round_probabilities=False)
    parts = zip(q[:29].split(queries), k[:40].split(keys), v[:40].split(keys), strict=True)
    exact = [
        torch.cat(x) for x in zip(*(by_hand(*x, causal, left, sink) for x in parts), strict=True)
    ]
    assert_accurate(out[:29], exact[0])
    assert not out[29:].any()
    torch.testing.assert_close(lse[:29], exact[1].float(), rtol=1e-5, atol=1e-4)
    given = torch.empty_like(out)
    assert attention(*inputs, **options, out=given) is given
    torch.testing.assert_close(given, out, rtol=0.02, atol=0.02)
    assert kernels == {"varlen_attention": 2}


@pytest.mark.parametrize("stored", LARGEST, ids=str)
@pytest.mark.parametrize(("turned_in", "turned_out"), [(False, False), (True, False), (True, True)])
def test_the_product(kernels, stored, turned_in, turned_out):
    random = Random()
    x, weights, bias = (
        random.normal(3, 20, 128),
        narrow(random.normal(3, 40, 128).float() * 70, stored),
        random.normal(3, 1, 40),
    )
    groups = x.float().unflatten(2, (2, 64))
    steps = groups.abs().amax(3, keepdim=True) / LARGEST[stored]
    sums = (narrow(groups / steps, stored).double() * steps).flatten(2) @ weights.double().mT / 512
    options = {"transpose_bm": turned_out, "transpose_bm_in": turned_in}
    inputs = x.transpose(0, 1).contiguous() if turned_in else x, weights, torch.tensor(1 / 512), 64
    plain, biased = (
        product(*inputs, dtype=torch.float16, **options),
        product(*inputs, bias, **options),
    )
    assert (plain.dtype, plain.is_contiguous()) == (torch.float16, True)
    plain, biased = (y.transpose(0, 1) if turned_out else y for y in (plain, biased))
    assert_accurate(plain, sums)
    assert (biased != sums.bfloat16() + bias).float().mean() < 0.01
    given = torch.empty_like(product(*inputs, **options))
    assert product(*inputs, YQ=given, **options) is given
    assert kernels == {"bmm_transpose_fp8": 4}


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "dropout_p": 0.1,
        "window_size": (4, 0),
        "return_attn_probs": True,
        **dict.fromkeys(("bias", "alibi_slopes", "block_table"), torch.zeros(2)),
    }.items(),
)
def test_what_attention_lacks_is_refused_by_name(name, value):
    q = torch.zeros(3, 2, 16)
    with pytest.raises(latenta.UnsupportedError, match=f"^flash_attn_varlen_func: {name} "):
        attention(q, q, q, offsets([3]), offsets([3]), 3, 3, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("splitK", 2),
        ("group_size", 96),
        ("dtype", torch.float32),
        ("WQ", torch.zeros(2, 8, 16)),
        ("WQ", torch.zeros(2, 16, 8, dtype=torch.int8)),
        ("w_scale", torch.ones(2)),
        ("bias", torch.zeros(2, 8)),
        ("YQ", torch.zeros(3, 2, 8)),
    ],
)
def test_the_products_refusals(name, value):
    valid = {
        "X": torch.zeros(2, 3, 16),
        "WQ": torch.zeros(2, 8, 16, dtype=torch.int8),
        "w_scale": torch.ones(1),
    }
    with pytest.raises((TypeError, ValueError), match=f"quant: {name} "):
        product(**valid | {name: value})
