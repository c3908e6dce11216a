"""A bad index stays in bounds on a GPU: a read gives NaN, a write is dropped, both report."""

from types import SimpleNamespace

import pytest
import torch

import gpus
import latenta
from calls import valid_call, written
from latenta.backends import choice, in_python
from latenta.backends.native import NATIVE
from latenta.models.synthetic import Random
from support import assert_same_bits, offsets, quantised_like

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """On their way to Triton these tensors are the CPU's, whose index values would be checked."""
    for name in NATIVE if gpus.TRITON else ():
        monkeypatch.setitem(NATIVE, name, lambda *_: None)


FAR = [2**31 - 1, 2**32, 2**62]


def assert_reported(pattern):
    with pytest.raises(ValueError, match=f"^{pattern}"):
        latenta.check_indices()
    latenta.check_indices()  # Reading the flag cleared it.


def assert_only_these_are_nan(state, good, tokens):
    rest = [t for t in range(len(good.out)) if t not in tokens]
    assert all(part[tokens].isnan().all() for part in state)
    for got, expected in zip(state, good, strict=True):
        torch.testing.assert_close(got[rest], expected[rest])


@pytest.fixture(
    params=[(x, y) for x in (torch.float32, torch.bfloat16) for y in (None, "int8")], ids=str
)
def decode(request):
    dtype, quant = request.param
    random = Random(dtype)
    cache, table = random.paged([200, 40, 9], 16, 32, 8)
    cache = quantised_like(cache, quant, 1, "entries", random) if quant else cache
    inputs = {
        "block_table": table.long(),
        "seq_lens": torch.tensor([200, 40, 9]),
        "cu_seqlens_q": offsets([1, 2, 1], torch.int64),
    }
    q = random.normal(4, 3, 32), random.normal(4, 3, 8)
    return inputs, lambda: latenta.mla_decode(*q, cache, scale=0.2, **inputs)


@pytest.mark.parametrize("page", [-1, 17, *FAR])
@pytest.mark.parametrize(("place", "tokens"), [((0, 11), [0]), ((1, 0), [1, 2])])
def test_a_page_outside_the_cache(decode, page, place, tokens):
    inputs, run = decode
    good = run()
    inputs["block_table"][place] = page
    assert_only_these_are_nan(run(), good, tokens)
    assert_reported("mla_decode: block_table")


@pytest.mark.parametrize("length", [-1, 209, *FAR])
def test_a_length_that_the_table_cannot_hold(decode, length):
    inputs, run = decode
    good = run()
    inputs["seq_lens"][1] = length
    assert_only_these_are_nan(run(), good, [1, 2])
    assert_reported("mla_decode: seq_lens")


@pytest.mark.parametrize(
    ("place", "offset"), [(0, 1), (0, -1), (1, 4), (2, 2**32 + 3), (3, 3), (3, 5)]
)
def test_bad_offsets_spoil_every_row(decode, place, offset):
    inputs, run = decode
    inputs["cu_seqlens_q"][place] = offset
    assert all(part.isnan().all() for part in run())
    assert_reported("mla_decode: cu_seqlens_q")


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("values", [[0, 13, 3], [0, 1, 99], [0]])
def test_bad_varlen_offsets(name, values):
    arguments = valid_call("varlen_attention") | {name: torch.tensor(values)}
    if len(values) == 1:  # No sequence for the queries to be in
        name, arguments = (
            "cu_seqlens_q",
            arguments | {"cu_seqlens_q": offsets([]), "cu_seqlens_k": offsets([])},
        )
    assert all(part.isnan().all() for part in latenta.varlen_attention(**arguments))
    assert_reported(f"varlen_attention: {name}")


@pytest.mark.parametrize(("start", "length"), [(0, 8), (3, 5), (-1, 2), (0, -1), (2**62, 2**62)])
def test_padded_keys_that_reach_outside(start, length):
    random = Random()
    inputs = (random.normal(3, 2, 8), *random.normal(2, 2, 2, 7, 8), offsets([2, 1]), None)

    def run(starts, lengths):
        places = {"k_starts": torch.tensor(starts), "k_lens": torch.tensor(lengths)}
        return latenta.varlen_attention(*inputs, scale=0.3, **places)

    assert_only_these_are_nan(run([1, start], [6, length]), run([1, 0], [6, 1]), [2])
    assert_reported("varlen_attention: k_lens or k_starts")


@pytest.mark.parametrize(
    ("name", "place", "value", "tokens"),
    [
        ("block_table", (1, 1), 2**30, [2]),
        ("block_table", (0, 0), -1, [0, 1]),
        ("seq_lens", 1, 9, [2]),
    ],
)
def test_bad_indices_of_paged_heads(dtype, name, place, value, tokens):
    random = Random(dtype)
    inputs = {"block_table": torch.arange(4).view(2, 2), "seq_lens": torch.tensor([7, 5])}
    tensors = random.normal(3, 4, 16), *random.normal(2, 4, 4, 2, 16)

    def run():
        return latenta.paged_attention(*tensors, cu_seqlens_q=offsets([2, 1]), scale=0.3, **inputs)

    good = run()
    inputs[name][place] = value
    assert_only_these_are_nan(run(), good, tokens)
    assert_reported(f"paged_attention: {name}")


@pytest.mark.parametrize("shape", [(1, 1, 7), (2, 2, 6)])
@pytest.mark.parametrize("op", ["mla_decode", "varlen_attention", "paged_attention"])
@pytest.mark.parametrize("name", ["hide", "bias"])
def test_a_mask_that_is_too_small(op, shape, name):
    masks = [torch.zeros(x) for x in ((1, 2, 7), shape)]
    good, small = (
        getattr(latenta, op)(**valid_call(op), **{name: x.bool() if name == "hide" else x[:, None]})
        for x in masks
    )
    assert_only_these_are_nan(small, good, [0, 1])
    assert_reported("(.*attention|mla_decode): bias or hide")


@pytest.mark.parametrize("slot", [16, *FAR])
@pytest.mark.parametrize("op", ["write_cache", "mla_preprocess"])
def test_a_write_past_the_cache_is_dropped(op, slot):
    results = []
    for second in (-1, slot):
        arguments = valid_call(op) | {"slots": torch.tensor([5, second, 9])}
        getattr(latenta, op)(**arguments)
        results.append(written(op, arguments))
    assert_same_bits(*results)
    assert_reported(f"{op}: slots")


@pytest.mark.parametrize("slot", [4, *FAR])
def test_a_read_past_the_cache_is_nan(dtype, slot):
    cache = latenta.LatentCache.allocate(2, 2, latent_dim=8, rope_dim=3, dtype=dtype)
    for rows in latenta.read_cache(cache, torch.tensor([3, slot])):
        assert rows[1].isnan().all()
        assert not rows[0].any()
    assert_reported("read_cache: slots")


@pytest.mark.parametrize("position", [-1, 8, *FAR])
def test_a_position_outside_the_table(position):
    arguments = valid_call("mla_preprocess") | {"positions": torch.tensor([5, position, 4])}
    q_rope = latenta.mla_preprocess(**arguments).q_rope
    assert q_rope.isnan().flatten(1).all(1).tolist() == [False, True, False]
    assert arguments["cache"].rope.isnan().any(2).flatten().nonzero().tolist() == [[0]]
    assert_reported("mla_preprocess: positions")


@pytest.mark.parametrize("position", [-1, 8, *FAR])
def test_an_mrope_position_outside_the_table(position):
    arguments = valid_call("mrope")
    arguments["positions"][2, 1] = position
    latenta.mrope(**arguments)
    assert arguments["q"].isnan().sum(2).tolist() == [[0, 0], [12, 12], [0, 0]]
    assert arguments["k"].isnan().sum(2).tolist() == [[0], [12], [0]]
    assert_reported("mrope: positions")


@pytest.mark.parametrize(
    ("name", "value"),
    [("positions", [5, 6, 8]), ("block_table", [[0, 1], [2, -1]]), ("cu_seqlens", [0, 2, 2])],
)
def test_slots_of_gives_none(name, value):
    slots = latenta.slots_of(**valid_call("slots_of") | {name: torch.tensor(value)})
    assert (slots >= 0).tolist() == [True, True, False]
    assert_reported(f"slots_of: {name}")


@pytest.mark.skipif(gpus.TRITON, reason="on a CPU, index values are always checked")
def test_latenta_check_raises_before_any_write(monkeypatch):
    monkeypatch.setenv("LATENTA_CHECK", "1")
    arguments = valid_call("mla_decode") | {"block_table": torch.tensor([[0, 2], [1, 4]]).T}
    before = written("mla_decode", arguments)
    with pytest.raises(ValueError, match=r"^mla_decode: block_table\[1, 1\] .* got 4"):
        latenta.mla_decode(**arguments)
    assert_same_bits(written("mla_decode", arguments), before)

    monkeypatch.setenv("LATENTA_CHECK", "yes")
    with pytest.raises(ValueError, match="LATENTA_CHECK must be 0 or 1, got 'yes'"):
        latenta.mla_decode(**arguments)


@gpus.needs_emulation
def test_a_call_that_only_checks_reads_indices_through_its_caller(monkeypatch):
    """As for the Triton back end on a GPU."""
    backend = SimpleNamespace(launch=SimpleNamespace(INTERPRETED=True), OPERATORS={})
    backend.OPERATORS["mla_decode"] = lambda **_: None
    monkeypatch.setattr(in_python, "triton_backend", lambda: backend)
    arguments = valid_call("mla_decode") | {"block_table": torch.tensor([[0, 2], [1, 4]]).T}
    before = written("mla_decode", arguments)
    with choice.chosen("triton"):
        latenta.mla_decode(**arguments)
        monkeypatch.setenv("LATENTA_CHECK", "1")
        with pytest.raises(ValueError, match=r"^mla_decode: block_table\[1, 1\] .* got 4"):
            latenta.mla_decode(**arguments)
    assert_same_bits(written("mla_decode", arguments), before)


def retyped(op, dtype):
    """Its valid call, with 16-bit values where tensor cores are to take it."""
    random, arguments = Random(dtype), valid_call(op)
    arguments |= {x: None for x in ("out", "lse") if x in arguments}
    if op == "index_scores":
        return arguments | {"q": random.normal(3, 2, 16), "key_cache": random.normal(4, 4, 16)}
    cache, _ = random.paged([16], 4, 16, 8)
    return arguments | {
        "q_latent": random.normal(3, 2, 16),
        "q_rope": random.normal(3, 2, 8),
        "cache": cache,
    }


@pytest.mark.parametrize(
    ("name", "bad"), [("indices", 16), ("indices", 2**40), ("counts", -1), ("counts", 4)]
)
def test_a_bad_sparse_row(name, bad, dtype):
    arguments = retyped("sparse_mla", dtype)
    good = latenta.sparse_mla(**arguments)
    arguments[name][1] = bad
    assert_only_these_are_nan(latenta.sparse_mla(**arguments), good, [1])
    assert arguments["max_logits"].isnan().all(1).tolist() == [False, True, False]
    assert_reported(f"sparse_mla: {name}")


@pytest.mark.parametrize(
    ("name", "bad"), [("block_table", 4), ("block_table", -1), ("seq_lens", 9), ("seq_lens", -1)]
)
def test_a_bad_sequence_of_the_indexer(name, bad, dtype):
    arguments = retyped("index_scores", dtype)
    good = latenta.index_scores(**arguments)
    arguments[name][1] = bad
    scores = latenta.index_scores(**arguments)
    assert_same_bits([scores[:2]], [good[:2]])
    assert scores[2].isnan().all()
    assert_reported(f"index_scores: {name}")


def test_bad_offsets_of_the_indexer_and_a_bad_length_of_top_k():
    scores = latenta.index_scores(**valid_call("index_scores") | {"cu_seqlens_q": offsets([1, 1])})
    assert scores[2].isnan().all()
    assert_reported("index_scores: cu_seqlens_q")
    out = latenta.topk_indices(scores, torch.tensor([9, 1, -1]), 2)
    assert out.tolist() == [[-1, -1], [0, -1], [-1, -1]]
    assert_reported("topk_indices: lengths")
