"""npu_fused_infer_attention_score, against dense scores under a mask that is spelled out."""

from itertools import accumulate

import pytest
import torch

import latenta
from ascend_calls import COMPRESSED_MASK
from latenta.bench.measure import peak_memory
from latenta.integrations import ascend
from latenta.integrations.ascend.layouts import LAYOUTS
from latenta.models.synthetic import Random
from support import INF, assert_accurate, in_strips, paged

SCALE = 0.2


def attention(*tensors, **options):
    options = {"scale": SCALE, "softmax_lse_flag": True, "round_probabilities": False} | options
    return ascend.npu_fused_infer_attention_score(*tensors, **options)


def by_hand(q, k, v, hidden=None):
    """One sequence, as [S, N, D]."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = SCALE * torch.einsum("ihd,jhd->ihj", q.double(), k)
    scores = scores if hidden is None else scores.masked_fill(hidden[:, None], -INF)
    lse = scores.logsumexp(2, keepdim=True)
    return torch.einsum("ihj,jhd->ihd", scores.softmax(2).nan_to_num(0), v), lse.abs().where(
        lse.isinf(), lse
    )


def hidden_in(mode, queries, keys, before=2**31, after=2**31):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * (mode >= 3)
    return ahead > 0 if mode in (2, 3) else (ahead > after) | (ahead < -before)


def assert_states(got, exact):
    """The exact ones are a list of each sequence's."""
    out, lse = (torch.cat(x) for x in zip(*exact, strict=True))
    assert_accurate(got[0], out)
    torch.testing.assert_close(got[1], lse.float(), rtol=1e-5, atol=1e-4)


def laid_out(x, layout):
    """From [B, S, N, D]."""
    if layout == "BSH":
        return x.flatten(2)
    x, axes = (x, "BSND") if "B" in layout else (x[0], "TND" if "T" in layout else "SND")
    return x.permute([axes.index(axis) for axis in layout]).contiguous()


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout(kernels, name, rows):
    random, (layout, out_layout) = Random(), LAYOUTS[name]
    batch = 2 if "B" in layout else 1
    q, k, v = (random.normal(batch, *shape) for shape in ((rows, 4, 48), (9, 2, 48), (9, 2, 32)))
    options = {"input_layout": name, "num_heads": 4, "num_key_value_heads": 2}
    if "T" in layout:
        options |= {"actual_seq_lengths": [rows], "actual_seq_lengths_kv": [9]}
    inputs = [laid_out(x, layout) for x in (q, k, v)]
    out, lse = attention(*inputs, **options)
    exact = [torch.stack(x) for x in zip(*map(by_hand, q, k, v), strict=True)]
    assert out.is_contiguous()
    torch.testing.assert_close(out, laid_out(exact[0], out_layout).to(out.dtype), rtol=0, atol=0.02)
    torch.testing.assert_close(
        lse, laid_out(exact[1], "TND" if "T" in layout else "BNSD").float(), rtol=0, atol=1e-4
    )
    assert attention(*inputs, **options, softmax_lse_flag=False)[1].shape == (0,)
    assert kernels == {"varlen_attention": 2}


BANDS = [
    (2, 9, 9),
    (3, 9, 9),
    (4, 5, 0),
    (4, 2**31 - 1, 0),
    (4, 3, 2),
    (4, 9, -3),
    (4, -2, 6),
    (4, 2**31 - 1, 2**31 - 1),
]


@pytest.mark.parametrize(("mode", "before", "after"), BANDS)
@pytest.mark.parametrize("form", ["packed", "paged", "padded"])
def test_each_sparse_mode(backend, form, mode, before, after):
    random, queries, keys = Random(), [12, 1, 7], [20, 33, 4]
    q, k, v = (random.normal(3, *shape) for shape in ((12, 4, 32), (33, 2, 32), (33, 2, 32)))
    own = [
        [x[b, :n] for b, n in enumerate(counts)]
        for x, counts in ((q, queries), (k, keys), (v, keys))
    ]
    exact = [
        by_hand(a, b, c, hidden_in(mode, len(a), len(b), before, after))
        for a, b, c in zip(*own, strict=True)
    ]
    options = {
        "sparse_mode": mode,
        "pre_tokens": before,
        "next_tokens": after,
        "atten_mask": COMPRESSED_MASK,
    }
    options |= {"num_heads": 4, "num_key_value_heads": 2, "actual_seq_lengths_kv": keys}
    if form == "padded":
        out, lse = attention(q, k, v, input_layout="BSND", actual_seq_lengths=queries, **options)
        real = torch.arange(12) < torch.tensor(queries)[:, None]
        assert not out[~real].any()
        assert (lse.transpose(1, 2)[~real] == INF).all()
        assert_states((out[real], lse.transpose(1, 2)[real]), exact)
        return
    q, k, v = map(torch.cat, own)
    if form == "paged":
        cache, table, _ = paged(torch.cat([k, v], 1).flatten(1).split(keys), 16, 64)
        k, v, options = (
            cache.latent,
            cache.rope,
            options | {"block_table": table.int(), "block_size": 16},
        )
    else:
        options["actual_seq_lengths_kv"] = list(accumulate(keys))
    assert_states(
        attention(
            q, k, v, input_layout="TND", actual_seq_lengths=list(accumulate(queries)), **options
        ),
        exact,
    )


@pytest.mark.parametrize("shape", [(6, 10), (1, 6, 10), (2, 1, 6, 10), (1, 1, 8, 16)], ids=str)
@pytest.mark.parametrize(
    ("mode", "band"), [(0, {}), (0, {"pre_tokens": 2, "next_tokens": 3}), (1, {"next_tokens": 0})]
)
def test_full_masks(shape, mode, band):
    random = Random()
    q, k, v = (random.normal(2, rows, 2, 32) for rows in (6, 10, 10))
    mask = (random.normal(*shape) > 0).to(torch.uint8)
    mask[..., 2, :] = 1
    hidden = mask.view(-1, *shape[-2:])[:, :6, :10].bool().expand(2, -1, -1)
    hidden = hidden | (hidden_in(0, 6, 10, *band.values()) if mode == 0 else False)
    out, lse = attention(
        q, k, v, input_layout="BSND", num_heads=2, atten_mask=mask, sparse_mode=mode, **band
    )
    assert_states(
        (out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)), list(map(by_hand, q, k, v, hidden))
    )


@pytest.mark.parametrize("place", [(2, 1), (0, 2047), (2047, 0), (900, 901), (2047, 2047)])
def test_an_edit_of_the_compressed_mask_is_seen(place):
    q, mask = Random().normal(1, max(place) + 1, 2, 16), COMPRESSED_MASK.clone()
    options = {"input_layout": "BSND", "num_heads": 2, "sparse_mode": 3, "atten_mask": mask}
    ascend.npu_fused_infer_attention_score(q, q, q, **options)
    mask.data[place] ^= 1
    with pytest.raises(ValueError, match=r"atten_mask must be triu.* other values"):
        ascend.npu_fused_infer_attention_score(q, q, q, **options)


def test_one_query_without_rope_knows_only_a_full_mask():
    random = Random()
    q, k, v = (random.normal(2, rows, 2, 32) for rows in (1, 10, 10))
    mask = random.normal(2, 10) > 0
    for options, hidden in (
        ({"sparse_mode": 2, "atten_mask": COMPRESSED_MASK, "actual_seq_lengths": [0]}, [None] * 2),
        ({"atten_mask": mask, "next_tokens": 0}, mask[:, None]),
    ):
        out, lse = attention(q, k, v, input_layout="BSND", num_heads=2, **options)
        assert_states((out[:, 0], lse[:, :, 0]), list(map(by_hand, q, k, v, hidden)))


def test_rows_past_the_last_length_and_the_out_form():
    random = Random()
    q, k, v = (random.normal(rows, 2, 32) for rows in (8, 12, 12))
    options = {"input_layout": "TND", "num_heads": 2, "scale": SCALE, "round_probabilities": False}
    options |= {"actual_seq_lengths": [2, 5], "actual_seq_lengths_kv": [9, 9]}
    workspace = ascend._npu_fused_infer_attention_score_get_max_workspace(
        query=q, key=k, value=v, **options
    )
    out = [torch.full_like(q, torch.nan), torch.empty(8, 2, 1)]
    got = ascend.npu_fused_infer_attention_score.out(
        q, k, v, **options, softmax_lse_flag=True, workspace=workspace, out=out
    )
    assert all(a is b for a, b in zip(got, out, strict=True))
    assert_states(got, [by_hand(q[:2], k[:9], v[:9]), by_hand(q[2:], k[:0], v[:0])])


PAGES = {
    "rows": lambda x: x.flatten(2).contiguous(),
    "heads": lambda x: x.transpose(1, 2).contiguous(),
    "NZ": in_strips,
}


@pytest.mark.parametrize("form", PAGES)
@pytest.mark.parametrize(("name", "rows"), [("BNSD_NBSD", 1), ("BSND_NBSD", 3), ("TND_NTD", 3)])
@pytest.mark.parametrize(("key_heads", "op"), [(1, "mla_decode"), (2, "paged_attention")])
def test_decode_with_rope(backend, kernels, key_heads, op, name, rows, form):
    random, lengths, (layout, out_layout) = Random(), [40, 3], LAYOUTS[name]
    q, keys = random.normal(2, rows, 16, 80), [random.normal(n, key_heads, 80) for n in lengths]
    cache, table, _ = paged([x.flatten(1) for x in keys], 16, key_heads * 80)
    latent, rope = map(PAGES[form], cache.latent.unflatten(2, (key_heads, 80)).split(64, 3))
    exact = torch.stack(
        [
            by_hand(a, k, k[..., :64], hidden_in(3, rows, len(k)))[0]
            for a, k in zip(q, keys, strict=True)
        ]
    )
    options = {
        "block_table": table,
        "block_size": 16,
        "actual_seq_lengths_kv": lengths,
        "key_rope": rope,
    }
    if layout == "TND":
        q, exact, options["actual_seq_lengths"] = (
            q.flatten(0, 1)[None],
            exact.flatten(0, 1)[None],
            [3, 6],
        )
    if rows > 1:
        options |= {"sparse_mode": 3, "atten_mask": COMPRESSED_MASK[None, None].bool()}
    q, options["query_rope"] = (laid_out(x, layout) for x in q.split(64, 3))
    out, _ = attention(
        q,
        latent,
        latent.view(latent.shape),
        input_layout=name,
        num_heads=16,
        num_key_value_heads=key_heads,
        **options,
    )
    assert_accurate(out, laid_out(exact, out_layout))
    assert kernels == {op: 1}


def test_the_prefill_form_of_mla():
    random = Random()
    q, k, v = random.normal(9, 2, 192), random.normal(9, 2, 192), random.normal(9, 2, 128)
    options = {
        "query_rope": q[..., 128:],
        "key_rope": k[..., 128:],
        "sparse_mode": 3,
        "atten_mask": COMPRESSED_MASK,
    }
    options |= dict.fromkeys(("actual_seq_lengths", "actual_seq_lengths_kv"), (9,))
    got = attention(q[..., :128], k[..., :128], v, input_layout="TND", num_heads=2, **options)
    assert_states(got, [by_hand(q, k, v, hidden_in(3, 9, 9))])


@pytest.mark.parametrize("form", PAGES)
def test_no_cache_is_copied(form):
    def peak(pages):
        cache = PAGES[form](torch.zeros(pages, 16, 2, 32, dtype=torch.bfloat16))
        options = {
            "block_table": torch.tensor([[1, 0]]),
            "block_size": 16,
            "actual_seq_lengths_kv": [20],
        }
        q = cache.new_zeros(1, 1, 128)
        return peak_memory(
            lambda: attention(q, cache, cache, num_heads=4, num_key_value_heads=2, **options)
        )

    assert peak(2) == peak(4000)


UNSERVED = (
    "pse_shift dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 "
    "antiquant_scale antiquant_offset key_antiquant_scale key_antiquant_offset "
    "value_antiquant_scale value_antiquant_offset query_padding_size kv_padding_size "
    "key_shared_prefix value_shared_prefix actual_shared_prefix_len key_rope_antiquant_scale"
)


@pytest.mark.parametrize("name", UNSERVED.split())
def test_what_is_not_served_is_refused_by_name(name):
    q = torch.zeros(1, 2, 32)
    with pytest.raises(
        latenta.UnsupportedError, match=f"^npu_fused_infer_attention_score: {name} "
    ):
        attention(q, q, q, **{name: torch.ones(1)})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("input_layout", {"input_layout": "SBH"}),
        ("query", {"num_heads": 3}),
        ("query", {"query": torch.zeros(4, 2, 32, dtype=torch.int8)}),
        ("key", {"key": torch.zeros(4, 2, 32, dtype=torch.int8)}),
        ("key", {"num_key_value_heads": 1}),
        ("key", {"block_table": torch.zeros(2, 1, dtype=torch.int32), "block_size": 128}),
        ("query_rope", {"key_rope": torch.zeros(4, 2, 32)}),
        ("actual_seq_lengths", {"actual_seq_lengths": None}),
        ("actual_seq_lengths", {"actual_seq_lengths": [3, 1]}),
        ("actual_seq_lengths_kv", {"actual_seq_lengths_kv": [2, 5]}),
        ("actual_seq_lengths_kv", {"actual_seq_lengths_kv": [0, 2, 4]}),
        ("sparse_mode", {"sparse_mode": 9}),
        ("atten_mask", {"sparse_mode": 1}),
        ("atten_mask", {"sparse_mode": 3}),
        ("atten_mask", {"sparse_mode": 3, "atten_mask": COMPRESSED_MASK.T}),
        ("atten_mask", {"sparse_mode": 3, "atten_mask": COMPRESSED_MASK[:4, :4]}),
        ("atten_mask", {"atten_mask": torch.zeros(4, 4)}),
        ("atten_mask", {"atten_mask": COMPRESSED_MASK[:1, :1]}),
        ("out", {"out": [torch.zeros(4, 2, 32)]}),
    ],
)
def test_refusals(name, change):
    valid = dict.fromkeys(("query", "key", "value"), torch.zeros(4, 2, 32)) | {
        "num_heads": 2,
        "input_layout": "TND",
    }
    valid |= dict.fromkeys(("actual_seq_lengths", "actual_seq_lengths_kv"), (2, 4))
    with pytest.raises((TypeError, ValueError), match=f"^npu_fused_infer_attention_score: {name} "):
        attention(**valid | change)
