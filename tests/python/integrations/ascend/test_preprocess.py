"""Against the steps and roundings of Ascend's own reference, written out here."""

import pytest
import torch

import latenta
from ascend_calls import C, H, N, Q, R, preprocess_call
from latenta.backends import choice
from latenta.bench.measure import peak_memory
from latenta.integrations import ascend
from latenta.models.synthetic import Random
from support import in_strips

QUANT_MODES = ["per_tensor_quant_asymm", "per_token_quant_symm", "no_quant"]
CACHE_MODES = ["krope_ctkv", "kvcache", "nzcache", "int8_nzcache"]


def to_int8(x):
    return x.half().clamp(-128, 127).round().to(torch.int8)


def by_hand(given, matrices):
    """The five results, with the caches as rows."""
    dtype, mode = given["hiddenState"].dtype, given["quant_mode"]

    def project(x, i):
        if mode == "no_quant":
            return (x.to(dtype).double() @ matrices[i].double().T).to(dtype)
        descale = given[f"descale{i}"]
        descale = descale.int().view(torch.float32) if descale.dtype == torch.int64 else descale
        if mode == "per_tensor_quant_asymm":
            codes = to_int8(
                x.float() / given[f"quant_scale{i}"].float() + given[f"quant_offset{i}"]
            )
            return (
                (codes.double() @ matrices[i].double().T + given[f"bias{i}"]).float() * descale
            ).to(dtype)
        step = x.float().abs().amax(1, keepdim=True) / 127
        return (
            (to_int8(x.float() / step).double() @ matrices[i].double().T).float() * step * descale
        ).to(dtype)

    def norm(x, gain):
        return x.float() * (x.float().square().mean(1, keepdim=True) + 1e-6).rsqrt() * gain.float()

    def turn(x):
        if given["cos"] is None:
            return x
        a, b = x.float().chunk(2, 2)
        return (
            x.float() * given["cos"][:, None] + torch.cat([-b, a], 2) * given["sin"][:, None]
        ).to(dtype)

    latent, rope, inner = project(given["hiddenState"], 0).split([C, R, Q], 1)
    inner = norm(inner, given["gamma1"]) + (0 if mode == "no_quant" else given["beta1"])
    q, q_rope = project(inner, 1).view(-1, H, N + R).split([N, R], 2)
    q, latent = (
        torch.einsum("thn,hnc->thc", q.double(), given["wuk"].double()).to(dtype),
        norm(latent, given["gamma2"]),
    )
    if given["cache_mode"] == "int8_nzcache":
        q, latent = (
            to_int8(q.float() * given["q_nope_scale"][:, None]),
            to_int8(latent / given["ctkv_scale"]),
        )
    return q, latent.to(q.dtype), turn(q_rope), turn(rope[:, None])[:, 0], inner.to(dtype)


def pages_with(rows, slots, like, nz):
    pages = rows.new_zeros(len(like), like[0].numel() // rows.shape[1], rows.shape[1])
    pages.flatten(0, 1)[slots[slots >= 0].long()] = rows[slots >= 0]
    return (in_strips(pages) if nz else pages).reshape(like.shape)


def assert_as_by_hand(given, matrices, results):
    q, latent, q_rope, rope, inner = by_hand(given, matrices)
    mode, slots = given["cache_mode"] or "krope_ctkv", given["slotmapping"]
    if mode == "kvcache":
        latent, rope = torch.cat([latent, rope], 1), torch.zeros_like(rope)
        if given["q_out0"].shape[2] == C + R:
            q, q_rope = torch.cat([q, q_rope], 2), torch.zeros_like(q_rope)
    caches = [
        pages_with(x, slots, given[f"kv_cache_out{i}"], "nz" in mode)
        for i, x in enumerate((latent, rope))
    ]
    expected = q, caches[0], q_rope, caches[1], inner * bool(given["enable_inner_out"])
    for got, exact in zip(results, expected, strict=True):
        assert got.dtype == exact.dtype
        # 1e-3 is below a step of bfloat16, which the order of a float32 sum may still tip.
        assert (~got.float().isclose(exact.float(), 1e-3, 1e-3)).float().mean() <= 0.01
        assert (got.float() - exact.float()).norm() <= 1e-3 * exact.float().norm()


@pytest.mark.parametrize("quant_mode", QUANT_MODES)
@pytest.mark.parametrize("cache_mode", CACHE_MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_every_combination(backend, kernels, dtype, cache_mode, quant_mode):
    given, matrices = preprocess_call(Random(dtype), quant_mode, cache_mode)
    results = ascend.mla_preprocess(*given.values())
    assert all(a is b for a, b in zip(results, list(given.values())[-5:], strict=True))
    assert_as_by_hand(given, matrices, results)
    assert kernels == {"mla_preprocess": 1}


def test_more_than_1024_tokens_and_the_default_modes():
    given, matrices = preprocess_call(Random(), None, None, tokens=1100)
    given["enable_inner_out"] = given["cos"] = given["sin"] = None
    assert_as_by_hand(given, matrices, ascend.mla_preprocess(**given))


def test_one_cache_with_two_queries():
    given, matrices = preprocess_call(Random(), "no_quant", "kvcache")
    given["q_out0"] = given["q_out0"][..., :C].clone()
    assert_as_by_hand(given, matrices, ascend.mla_preprocess(**given))


@pytest.mark.parametrize("cache_mode", ["krope_ctkv", "nzcache", "int8_nzcache"])
def test_vllms_shape_of_a_cache_with_gaps_between_pages(cache_mode):
    given, matrices = preprocess_call(Random(), None, cache_mode)
    whole = [
        torch.zeros(len(given[name]), 2, 16, 1, x, dtype=given[name].dtype)
        for name, x in (("kv_cache_out0", C), ("kv_cache_out1", R))
    ]
    given["kv_cache_out0"], given["kv_cache_out1"] = (x[:, 0] for x in whole)
    assert_as_by_hand(given, matrices, ascend.mla_preprocess(**given))
    assert not any(x[:, 1].any() for x in whole)


def test_int8_queries_and_keys_decode_as_the_plain_ones_do():
    states = []
    for mode in ("nzcache", "int8_nzcache"):
        given, _ = preprocess_call(Random(), None, mode)
        given["slotmapping"] = torch.arange(len(given["slotmapping"]), dtype=torch.int32)
        q, latent, q_rope, rope, _ = ascend.mla_preprocess(**given)
        scales = (
            {"scale": given["ctkv_scale"].float(), "static_scale": True} if "int8" in mode else {}
        )
        cache = latenta.LatentCache(latent.view(-1, 16, C), rope.view(-1, 16, R), **scales, nz=True)
        options = (
            {"q_scale": (1 / given["q_nope_scale"].float()).expand(len(q), H)} if scales else {}
        )
        pages = torch.arange(len(latent))[None], torch.tensor([len(q)])
        states.append(
            latenta.mla_decode(
                q,
                q_rope,
                cache,
                *pages,
                cu_seqlens_q=torch.tensor([0, len(q)]),
                scale=0.05,
                **options,
            )
        )
    plain, coded = (state.out.float() for state in states)
    assert (plain - coded).norm() < 0.03 * plain.norm()


@pytest.mark.parametrize("hidden", [200, 1184], ids=["padded strips", "whole strips"])
@pytest.mark.parametrize("quant_mode", [None, "no_quant"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_any_edit_of_a_weight_is_seen(backend, tokens, quant_mode, hidden):
    given, matrices = preprocess_call(Random(), quant_mode, "nzcache", tokens, hidden=hidden)
    given["slotmapping"] += 1
    ascend.mla_preprocess(**given)
    for name, matrix in zip(("wdqkv", "wuq"), matrices, strict=True):
        run = given[name].shape[3]
        given[name].data[0, 1, 3::7, 5] = matrix[3::7, run + 5] = 9
    assert_as_by_hand(given, matrices, ascend.mla_preprocess(**given))


@pytest.mark.skipif(bool(choice.forced), reason="the other back ends copy a weight for one call")
def test_no_weight_is_copied(monkeypatch):
    given = preprocess_call(Random(), "no_quant", None, 1, hidden=8192)[0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert peak_memory(lambda: ascend.mla_preprocess(**given)) < given["wdqkv"].nbytes / 8


@pytest.mark.parametrize("cache_mode", CACHE_MODES)
def test_no_cache_is_copied(cache_mode):
    small, large = (preprocess_call(Random(), None, cache_mode, pages=x)[0] for x in (2, 4000))
    assert peak_memory(lambda: ascend.mla_preprocess(**large)) == peak_memory(
        lambda: ascend.mla_preprocess(**small)
    )


def test_an_element_of_a_weight_lies_where_ascend_has_it():
    matrix = torch.zeros(16, 32, dtype=torch.bfloat16)
    matrix[3, 18] = 1
    assert ascend.to_nz(matrix).flatten().nonzero().tolist() == [[306]]
    assert ascend.to_nz(torch.zeros(17, 33, dtype=torch.int8)).shape == (1, 2, 32, 32)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("quant_mode", lambda x: "per_token_quant_asymm"),
        ("quant_mode", lambda x: "fp8"),
        ("cache_mode", lambda x: "nz"),
        ("wdqkv", lambda x: x[0, 0]),
        ("wuq", lambda x: x.bfloat16()),
        ("descale0", lambda x: None),
        ("descale1", lambda x: x.bfloat16()),
        ("bias0", lambda x: x[1:]),
        ("quant_scale1", lambda x: None),
        ("ctkv_scale", lambda x: None),
        ("q_nope_scale", lambda x: x[1:]),
        ("cos", lambda x: None),
        ("sin", lambda x: x[:, :8]),
        ("gamma2", lambda x: x[1:]),
        ("slotmapping", lambda x: x[1:]),
        ("q_out0", lambda x: x.bfloat16()),
        ("kv_cache_out0", lambda x: x.transpose(1, 2)),
        ("kv_cache_out1", lambda x: x[:1]),
        ("inner_out", lambda x: x[:, 1:]),
    ],
)
def test_refusals_name_the_argument_and_write_nothing(name, change):
    given, _ = preprocess_call(Random(), "per_tensor_quant_asymm", "int8_nzcache")
    with pytest.raises((TypeError, ValueError), match=f"^mla_preprocess: {name} "):
        ascend.mla_preprocess(**given | {name: change(given[name])})
    assert not any(x.any() for x in list(given.values())[-5:])
