"""DeepGEMM's indexer functions, against their formula."""

import math

import pytest
import torch

from latenta.integrations import deep_gemm
from latenta.models.synthetic import Random

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def stored(form, random, *shape, scaled=True):
    """Codes, scales, and the values that they stand for."""
    if form == "fp8":
        codes = random.normal(*shape, 128).to(torch.float8_e4m3fn)
        scales = random.normal(*shape).float().exp() if scaled else None
        return codes, scales, codes.double() * (scales[..., None] if scaled else 1)
    nibbles = torch.randint(16, (*shape, 128), generator=random.generator, dtype=torch.uint8)
    powers = torch.randint(124, 130, (*shape, 4), generator=random.generator, dtype=torch.uint8)
    values = FP4[nibbles.long() % 8].double() * (1 - nibbles // 8 * 2.0)
    values *= (powers - 127.0).exp2().repeat_interleave(32, -1)
    return nibbles[..., ::2] + 16 * nibbles[..., 1::2], powers.view(torch.int32)[..., 0], values


def assert_logits(got, q, keys, weights, seen):
    exact = (weights.double()[:, None] @ (q @ keys.mT).relu())[:, 0]
    bound = 1e-5 * float(exact.abs().max())
    torch.testing.assert_close(got.double(), exact.where(seen, -math.inf), rtol=0, atol=bound)


@pytest.mark.parametrize("form", ["fp8", "fp4"])
def test_dense_logits_have_each_rows_own_range(backend, kernels, form):
    random, j = Random(), torch.arange(300)
    (*q, exact_q), (*kv, keys) = stored(form, random, 4, 8, scaled=False), stored(form, random, 300)
    weights = random.normal(4, 8).float()
    start, end = torch.tensor([[0, 0, 140, 299], [1, 130, 300, 299]], dtype=torch.int32)
    got = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights, start, end)
    assert_logits(got, exact_q, keys, weights, (j >= start[:, None]) & (j < end[:, None]))
    assert kernels["index_scores"] == 1
    if form == "fp8":
        shifted = deep_gemm.fp8_mqa_logits(q[0], kv, weights, start, end, False, 160)
        assert torch.equal(shifted[2], got[2, 140:])


@pytest.mark.parametrize("form", ["fp8", "fp4"])
@pytest.mark.parametrize("lengths", [[[69, 70], [3, 1]], [70, 3]], ids=["each query", "causal"])
def test_paged_logits(backend, form, lengths):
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
        if form == "fp8"
        else deep_gemm.fp8_fp4_paged_mqa_logits(q, *pages)
    )
    ends = lengths if lengths.dim() == 2 else lengths[:, None] + torch.tensor([-1, 0])
    own = keys[table.clamp(min=0)].flatten(1, 2).repeat_interleave(2, 0)
    assert_logits(got, exact_q.flatten(0, 1), own, weights, torch.arange(128) < ends.view(4, 1))


def test_bad_input_is_named():
    q, keys = (stored("fp8", Random(), *shape) for shape in ((1, 2), (5,)))
    rest = torch.ones(1, 2), torch.tensor([0]), torch.tensor([5])
    with pytest.raises(TypeError, match=r"q must be torch\.float8_e4m3fn"):
        deep_gemm.fp8_mqa_logits(q[2], keys[:2], *rest)
    with pytest.raises(TypeError, match="kv must be a pair"):
        deep_gemm.fp8_mqa_logits(q[0], keys[0], *rest)
    with pytest.raises(
        ValueError, match=r"kv_cache must be uint8 of shape \[pages, page_size, 1, 132\]"
    ):
        deep_gemm.fp8_paged_mqa_logits(q[0][None], torch.zeros(1, 4, 1, 128), *rest, None, 4)
