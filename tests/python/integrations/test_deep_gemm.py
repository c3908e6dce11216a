"""DeepGEMM's indexer functions, against their formula."""

import math

import pytest
import torch

import gpus
from latenta.backends import choice
from latenta.bench.measure import peak_memory
from latenta.integrations import deep_gemm
from latenta.models.synthetic import Random

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def stored(form, random, *shape, scaled=True):
    """Codes, scales, and the values that they stand for."""
    kind, width = form
    if kind == "fp4":
        nibbles = torch.randint(16, (*shape, width), generator=random.generator, dtype=torch.uint8)
        values = FP4[nibbles.long() % 8].double() * (1 - nibbles // 8 * 2.0)
        codes = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).view(torch.int8)
    else:
        codes = random.normal(*shape, width).to(torch.float8_e4m3fn)
        values = codes.double()
    if kind == "fp8":
        scales = random.normal(*shape).float().exp() if scaled else None
        return codes, scales, values * (scales[..., None] if scaled else 1)
    powers = torch.randint(124, 130, (*shape, 4), generator=random.generator, dtype=torch.uint8)
    powers[..., width // 32 :] = 255  # The padding would be NaN.
    factors = (powers[..., : width // 32] - 127.0).exp2().repeat_interleave(32, -1)
    return codes, powers.view(torch.int32)[..., 0], values * factors


FP8 = "fp8", 128
FORMS = [FP8, ("fp4", 128), ("fp4", 64), ("mxfp8", 128), ("mxfp8", 64), ("mxfp8", 32)]


def assert_logits(got, q, keys, weights, seen):
    exact = (weights.double()[:, None] @ (q @ keys.mT).relu())[:, 0]
    bound = 1e-5 * float(exact.abs().max())
    torch.testing.assert_close(got.double(), exact.where(seen, -math.inf), rtol=0, atol=bound)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_dense_logits_have_each_rows_own_range(backend, kernels, form):
    random, j = Random(), torch.arange(300)
    (*q, exact_q), (*kv, keys) = stored(form, random, 4, 8, scaled=False), stored(form, random, 300)
    weights = random.normal(4, 8).float()
    start, end = torch.tensor([[0, 0, 140, 299], [1, 130, 300, 299]], dtype=torch.int32)
    got = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights, start, end)
    assert_logits(got, exact_q, keys, weights, (j >= start[:, None]) & (j < end[:, None]))
    assert kernels["index_scores"] == 1
    shifted = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights, start, end, max_seqlen_k=170)
    padded = torch.nn.functional.pad(got, (0, 170), value=-math.inf)
    torch.testing.assert_close(shifted, padded.gather(1, start[:, None] + torch.arange(170)))
    if form == FP8:
        assert torch.equal(
            deep_gemm.fp8_mqa_logits(q[0], kv, weights, start, end, False, 170), shifted
        )


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("lengths", [[[69, 70], [3, 1]], [70, 3]], ids=["each query", "causal"])
def test_paged_logits(backend, kernels, monkeypatch, form, lengths):
    monkeypatch.setattr(deep_gemm.logits, "_KEYS", 50)  # An MX cache then takes several pieces.
    monkeypatch.setattr(deep_gemm.logits, "_SEQUENCES", torch.tensor(lengths).dim())
    random, lengths = Random(), torch.tensor(lengths, dtype=torch.int32)
    (*q, exact_q), (*kv, keys) = (
        stored(form, random, 2, 2, 8, scaled=False),
        stored(form, random, 4, 64),
    )
    cache = torch.cat([x.view(torch.uint8).flatten(1) for x in kv], 1).view(4, 64, 1, -1)
    weights, table = random.normal(4, 8).float(), torch.tensor([[3, 0], [2, -7]], dtype=torch.int32)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 132)
    assert schedule.shape == (133, 2)
    pages = cache, weights, lengths, table, schedule, 128
    got = (
        deep_gemm.fp8_paged_mqa_logits(q[0], *pages)
        if form == FP8
        else deep_gemm.fp8_fp4_paged_mqa_logits(q, *pages)
    )
    ends = lengths if lengths.dim() == 2 else lengths[:, None] + torch.tensor([-1, 0])
    own = keys[table.clamp(min=0)].flatten(1, 2).repeat_interleave(2, 0)
    assert_logits(got, exact_q.flatten(0, 1), own, weights, torch.arange(128) < ends.view(4, 1))
    assert kernels["index_scores"]


def test_the_positional_arguments_of_the_newest_release_are_refused():
    (*q, _), (*kv, _) = stored(FP8, Random(), 1, 2, scaled=False), stored(FP8, Random(), 9)
    rest = torch.ones(1, 2), torch.tensor([3]), torch.tensor([9])
    with pytest.raises(TypeError, match="give max_seqlen_k by keyword"):
        deep_gemm.fp8_fp4_mqa_logits(q, kv, *rest, 6)
    pages = torch.zeros(1, 4, 1, 132, dtype=torch.uint8), rest[0], rest[1], torch.tensor([[0]])
    with pytest.raises(TypeError, match="give indices by keyword"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q[0][None], None), *pages, None, 4, torch.tensor([0]))


def test_scales_of_another_format_are_refused():
    fp4, fp8 = stored(("fp4", 128), Random(), 1, 2), stored(FP8, Random(), 1, 2, scaled=False)
    rest = torch.ones(1, 2), torch.tensor([0]), torch.tensor([2])
    for q, scales in ((fp4, torch.ones(2)), (fp8, torch.ones(2, dtype=torch.int32))):
        with pytest.raises(TypeError, match=r"kv\[1\] must be"):
            deep_gemm.fp8_fp4_mqa_logits(q[:2], (q[0][0], scales), *rest)


@pytest.mark.skipif(bool(choice.forced or gpus.EMULATED), reason="it measures the CPU's kernels")
def test_memory_follows_the_result_and_the_keys_in_use():
    (q, *_), (*kv, _) = stored(FP8, Random(), 500, 2, scaled=False), stored(FP8, Random(), 20_000)
    start = 30 * torch.arange(500)
    rest = torch.ones(500, 2), start, start + 64, False, 64
    assert (
        peak_memory(lambda: deep_gemm.fp8_mqa_logits(q, kv, *rest)) < 2e6
    )  # All logits take 40 MB.

    *q, _ = stored(("fp4", 128), Random(), 8, 1, 2)
    cache, lengths = torch.zeros(16, 64, 1, 68, dtype=torch.uint8), torch.full((8, 1), 1000)
    pages = cache, torch.ones(8, 2), lengths, torch.zeros(8, 4096, dtype=torch.int32), None, 262_144
    result = 8 * 262_144 * 4
    assert peak_memory(lambda: deep_gemm.fp8_fp4_paged_mqa_logits(q, *pages)) < result + 4e6


def test_bad_input_is_named():
    q, keys = (stored(FP8, Random(), *shape) for shape in ((1, 2), (5,)))
    rest = torch.ones(1, 2), torch.tensor([0]), torch.tensor([5])
    with pytest.raises(TypeError, match=r"q must be float8_e4m3fn"):
        deep_gemm.fp8_mqa_logits(q[2], keys[:2], *rest)
    with pytest.raises(TypeError, match="kv must be a pair"):
        deep_gemm.fp8_mqa_logits(q[0], keys[0], *rest)
    with pytest.raises(
        ValueError, match=r"kv_cache must be uint8 of shape \[pages, page_size, 1, 132\]"
    ):
        deep_gemm.fp8_paged_mqa_logits(q[0][None], torch.zeros(1, 4, 1, 128), *rest, None, 4)
