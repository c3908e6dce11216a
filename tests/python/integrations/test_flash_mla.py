"""Against FlashMLA's documented results, worked out here in float64 on plain tensors."""

import inspect
from functools import partial

import pytest
import torch

from gpus import BACKENDS
from latenta.backends.native import NATIVE
from latenta.integrations import flash_mla
from latenta.models.synthetic import Random
from support import INF, NAN, assert_accurate, assert_same_bits, offsets


def attend(q, keys, sees, value_width, scale, sink=None, values=None):
    """q [Q, H, D] over keys [Q or 1, S, Hk, D], of which a query sees those in `sees` [Q, S]."""
    keys = keys.double().nan_to_num().repeat_interleave(q.shape[1] // keys.shape[2], 2)
    values = keys[..., :value_width] if values is None else values.double()
    scores = (q.double()[:, None] * keys).sum(3).mul(scale).masked_fill(~sees[..., None], -INF)
    lse = scores.logsumexp(1)
    total = lse if sink is None else torch.logaddexp(lse, sink.double())
    out = ((scores - total[:, None]).exp().nan_to_num()[..., None] * values).sum(1)
    largest = torch.cat([scores, torch.full_like(lse, -INF)[:, None]], 1).amax(1)
    return out, lse.masked_fill(lse == -INF, INF), largest


def assert_results(out, lse, exact):
    assert_accurate(out, exact[0])
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), exact[1], atol=1e-4, rtol=1e-5)


def fp8_cache(random, pages, page_size):
    """Bytes laid out as FlashMLA describes them, and the values that they stand for."""
    codes = random.normal(pages, page_size, 1, 4, 128, std=60).to(torch.float8_e4m3fn)
    scales = random.normal(pages, page_size, 1, 4, std=0.002, mean=0.02).float()
    rope = random.normal(pages, page_size, 1, 64)
    entries = torch.cat([x.view(torch.uint8) for x in (codes.flatten(3), scales, rope)], 3)
    latent = (codes.double() * scales[..., None]).flatten(3)
    return entries.view(torch.float8_e4m3fn), torch.cat([latent, rope], 3)


def sinks(heads):
    return torch.tensor([-INF, INF, *torch.linspace(-2, 6, heads - 2)])


@pytest.mark.parametrize(
    ("queries", "key_heads", "causal", "form"),
    [(1, 1, False, ""), (3, 2, True, ""), (3, 1, False, "sink"), (2, 1, True, "fp8")],
)
def test_dense_decode(backend, kernels, queries, key_heads, causal, form):
    random, lengths = Random(), torch.tensor([0, 1, 100, 128], dtype=torch.int32)
    q, table = random.normal(4, queries, 8, 576), random.permutation(8).view(4, 2)
    cache = plain = random.normal(8, 64, key_heads, 576)
    cache[table[2, 1], 36:] = NAN
    if form == "fp8":
        cache, plain = fp8_cache(random, 8, 64)
    options = {"causal": causal, "is_fp8_kvcache": form == "fp8"}
    sink = sinks(8) if form == "sink" else None
    plan = flash_mla.get_mla_metadata(lengths, queries * 8 // key_heads, key_heads)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, table, lengths, 512, *plan, attn_sink=sink, **options
    )
    assert kernels["mla_decode"] == key_heads
    assert lse.shape == (4, 8, queries)
    assert lse.is_contiguous()
    for b, length in enumerate(lengths.tolist()):
        sees = torch.ones(queries, length, dtype=torch.bool).tril(length - queries * causal)
        keys = plain[table[b]].flatten(0, 1)[None, :length]
        assert_results(out[b], lse[b].T, attend(q[b], keys, sees, 512, 576**-0.5, sink))


@pytest.mark.parametrize("extra", [False, True])
@pytest.mark.parametrize("sink", [None, sinks(4)], ids=["", "sink"])
def test_sparse_decode_from_the_fp8_cache(backend, kernels, extra, sink):
    random = Random()
    q, given, keys, sees = random.normal(3, 2, 4, 576), [], [], []
    for pages, page_size, k in [(4, 64, 70), (9, 2, 5)][: 1 + extra]:
        cache, plain = fp8_cache(random, pages, page_size)
        indices = torch.randint(-9, pages * page_size, (3, 2, k), generator=random.generator).int()
        indices[0, 0] = -1
        counts = torch.tensor([k, 0 if k > 5 else 2, 3], dtype=torch.int32)
        given += [cache, indices, counts]
        keys.append(plain.flatten(0, 1)[indices])
        sees.append((indices >= 0) & (torch.arange(k) < counts[:, None, None]))
    names = "k_cache indices topk_length extra_k_cache extra_indices_in_kvcache extra_topk_length"
    buffer = torch.full((3, 2, 4, 512), NAN, dtype=q.dtype)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q=q,
        block_table=None,
        cache_seqlens=None,
        head_dim_v=512,
        tile_scheduler_metadata=flash_mla.get_mla_metadata()[0],
        softmax_scale=0.1,
        is_fp8_kvcache=True,
        attn_sink=sink,
        out=buffer,
        **dict(zip(names.split(), given, strict=False)),
    )
    assert out is buffer
    assert kernels["sparse_mla"] == 1 + (extra and backend in BACKENDS)  # A GPU merges states.
    assert (lse[0, :, 0] == INF).all()
    for b in range(3):
        exact = attend(q[b], torch.cat(keys, 2)[b], torch.cat(sees, 2)[b], 512, 0.1, sink)
        assert_results(out[b], lse[b].T, exact)


@pytest.mark.parametrize(("key_heads", "width"), [(1, 576), (2, 512)])
def test_sparse_prefill_takes_an_index_past_the_end_as_padding(backend, kernels, key_heads, width):
    random, counts = Random(), torch.tensor([40, 40, 0, 17, 40], dtype=torch.int32)
    q, kv = random.normal(5, 4, width), random.normal(30, key_heads, width)
    indices = torch.randint(-5, 45, (5, key_heads, 40), generator=random.generator).int()
    indices[0], indices[1, :, 0] = 30, 2**31 - 1
    out, largest, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.1, 512, sinks(4), counts)
    assert kernels["sparse_mla"] == key_heads
    for head, own in enumerate(torch.arange(4).chunk(key_heads)):
        rows = indices[:, head]
        sees = (rows >= 0) & (rows < 30) & (torch.arange(40) < counts[:, None])
        exact = attend(q[:, own], kv[rows % 30, head, None], sees, 512, 0.1, sinks(4)[own])
        assert_results(out[:, own], lse[:, own], exact)
        torch.testing.assert_close(largest[:, own].double(), exact[2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_varlen_attention_plain_and_packed(backend, kernels, causal):
    random, counts, lengths = Random(), [3, 20, 4], [0, 50, 2]
    q, kv = random.normal(27, 4, 48), random.normal(52, 2, 48 + 32)
    k, v = kv.split([48, 32], 2)
    cu = offsets(counts), offsets(lengths), 20, 50
    out, lse = flash_mla.flash_attn_varlen_func(q, k, v, *cu, causal=causal)
    assert kernels["varlen_attention"] == 1
    assert lse.stride() == (1, 27)
    pieces = zip(*(x.split(counts) for x in (q, out, lse)), kv.split(lengths), strict=True)
    for own, *results, keys in pieces:
        sees = torch.ones(len(own), len(keys), dtype=torch.bool).tril(len(keys) - len(own) * causal)
        values = keys[None, ..., 48:].repeat_interleave(2, 2)
        assert_results(*results, attend(own, keys[None, ..., :48], sees, 0, 48**-0.5, None, values))

    packed = flash_mla.flash_attn_varlen_kvpacked_func(q, kv, *cu, 48, causal=causal)
    assert_same_bits(packed, (out, lse))
    qkv, options = random.normal(27, 4, 128), {"softmax_scale": 0.3, "causal": causal}
    assert_same_bits(
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, cu[0], 20, 48, **options),
        flash_mla.flash_attn_varlen_func(*qkv.split(48, 2), cu[0], cu[0], 20, 20, **options),
    )


def decode(**changes):
    arguments = {
        "q": torch.zeros(2, 1, 4, 576).bfloat16(),
        "k_cache": torch.zeros(2, 64, 1, 576).bfloat16(),
        "block_table": torch.zeros(2, 1, dtype=torch.int32),
        "cache_seqlens": torch.ones(2, dtype=torch.int32),
        "head_dim_v": 512,
        "tile_scheduler_metadata": None,
    }
    return flash_mla.flash_mla_with_kvcache(**arguments | changes)


def test_the_cache_is_not_copied(monkeypatch):
    seen, cache = [], torch.zeros(2, 64, 2, 600).bfloat16()[..., :576]
    monkeypatch.setitem(NATIVE, "mla_decode", lambda _, call: seen.append(call["cache"].latent))
    decode(k_cache=cache)
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in cache.unbind(2)]


def test_decode_compiles_whole():
    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(), decode())


INDICES = torch.zeros(2, 1, 8, dtype=torch.int32)
PACKED = torch.zeros(3, 2, 8), offsets([3]), 3


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("q must have shape", partial(decode, q=torch.zeros(2, 4, 576))),
        ("k_cache must be torch.bfloat16", partial(decode, k_cache=torch.zeros(2, 64, 1, 576))),
        ("heads that divide", partial(decode, k_cache=torch.zeros(2, 64, 3, 576).bfloat16())),
        ("q's width", partial(decode, k_cache=torch.zeros(2, 64, 1, 512).bfloat16())),
        ("head_dim_v must be at most", partial(decode, head_dim_v=600)),
        ("block_table must be a Tensor", partial(decode, block_table=None)),
        ("causal must be False", partial(decode, indices=INDICES, causal=True)),
        (r"indices must have shape \[B=2, Q=1, k\]", partial(decode, indices=INDICES[:1])),
        ("must come with indices", partial(decode, topk_length=INDICES[:, 0, 0])),
        (
            "extra_k_cache must be",
            partial(decode, indices=INDICES, extra_indices_in_kvcache=INDICES),
        ),
        ("attn_sink must be float32", partial(decode, attn_sink=torch.zeros(4).half())),
        ("out must be", partial(decode, out=torch.zeros(2, 1, 4, 512))),
        ("descale_q", partial(decode, descale_q=1)),
        *(
            (
                "656 or 352 bytes",
                partial(decode, is_fp8_kvcache=True, k_cache=torch.zeros(2, 64, 1, n).byte()),
            )
            for n in (528, 576, 584)
        ),
        ("dropout_p", partial(flash_mla.flash_attn_varlen_qkvpacked_func, *PACKED, 2, 0.1)),
        ("head_dim_qk", partial(flash_mla.flash_attn_varlen_qkvpacked_func, *PACKED, 5)),
        (
            "inference only",
            partial(decode, q=torch.zeros(2, 1, 4, 576).bfloat16().requires_grad_()),
        ),
    ],
)
def test_what_is_not_supported_raises(message, call):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


def test_arguments_keep_flash_mlas_names_and_order():
    rest = "dropout_p softmax_scale causal deterministic is_varlen"
    lengths = "cu_seqlens_qo cu_seqlens_kv max_seqlen_qo max_seqlen_kv"
    expected = {
        "flash_mla_with_kvcache": "q k_cache block_table cache_seqlens head_dim_v "
        "tile_scheduler_metadata num_splits softmax_scale causal is_fp8_kvcache indices attn_sink "
        "extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length out",
        "flash_mla_sparse_fwd": "q kv indices sm_scale d_v attn_sink topk_length out",
        "flash_attn_varlen_func": f"q k v {lengths} {rest}",
        "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen head_dim_qk {rest}",
        "flash_attn_varlen_kvpacked_func": f"q kv {lengths} head_dim_qk {rest}",
    }
    for name, arguments in expected.items():
        assert inspect.getfullargspec(getattr(flash_mla, name)).args == arguments.split()


def test_probabilities_are_rounded_as_in_flash_mla_unless_that_is_turned_off(monkeypatch):
    seen = []
    monkeypatch.setitem(
        NATIVE, "mla_decode", lambda _, call: seen.append(call["round_probabilities"])
    )
    decode()
    decode(round_probabilities=False)
    assert seen == [True, False]
