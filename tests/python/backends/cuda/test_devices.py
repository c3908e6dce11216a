"""The layer and enabled models with their tensors on a device, through PyTorch's own dispatch."""

from copy import deepcopy

import pytest
import torch

import latenta
from gpus import EMULATED, needs_hardware
from latenta import LatentCache, MLAAttention, PageAllocator, reference
from latenta.models.synthetic import LayerShape, Random
from support import assert_accurate

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_hardware)])
def device(request):
    yield request.param
    latenta.check_indices()


@pytest.fixture
def elsewhere():
    """Within it, a tensor that is made without naming its device lands on the wrong one."""
    return torch.device("meta")


@pytest.mark.parametrize("top_k", [None, 80])
def test_the_layer_stays_on_its_device(device, top_k, elsewhere, kernels):
    random = Random(torch.float32)
    weights, hidden = random.weights(LayerShape(48, 40, 3, 64, 8, 16, 12)), random.normal(200, 48)
    weights = random.sparse(weights, top_k, 16, 16) if top_k else weights

    def run(device):
        keys = torch.zeros(40, 16, 16, device=device) if top_k else None
        layer = MLAAttention(weights, context_chunk=32).to(device)
        cache = LatentCache.allocate(
            40, 16, latent_dim=64, rope_dim=8, dtype=torch.float32, device=device
        )
        pages, cos_sin = (
            PageAllocator(40, 16, device=device),
            latenta.rope_table(300, 8, device=device),
        )
        for counts in [(90, 0, 70, 7), (1, 50, 120, 2)]:
            batch = pages.extend(dict(enumerate(counts)))
            out = layer(hidden[: sum(counts)].to(device), cos_sin, cache, batch, keys)
        return out.cpu()

    expected = run("cpu")
    with elsewhere:
        torch.testing.assert_close(run(device), expected, atol=4e-5, rtol=0)
    assert set(kernels) >= {
        "varlen_attention",
        "mla_decode",
        "sparse_mla" if top_k else "merge_states",
    }


def test_an_enabled_model_stays_on_its_device(device, elsewhere, kernels):
    from models import assert_logits_close, build, cache_of, padded

    stock = build("deepseek_v3 yarn bias", first_k_dense_replace=2).to(device)
    # The emulation takes each tensor for one on a GPU, where `linear` has no effect.
    ours = latenta.enable(deepcopy(stock), linear=not EMULATED)
    ids, mask = (x.to(device) for x in padded([30, 7]).values())

    def logits(model):
        first = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
        return model(ids[:, -1:], attention_mask=mask, past_key_values=cache_of(first)).logits

    expected = logits(stock)
    with elsewhere:
        assert_logits_close(logits(ours), expected)
    assert kernels["mla_preprocess"] >= 4


@needs_hardware
def test_a_call_waits_for_its_own_stream_and_for_nothing_else():
    random, stream = Random(device="cuda"), torch.cuda.Stream()
    a, b = random.normal(70, 2, 64), random.normal(2, 64, 64)
    late = torch.zeros_like(a)
    latenta.bmm_transpose(a, b)  # Loading a kernel may synchronise.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        latenta.bmm_transpose(a, b)
        torch.cuda._sleep(1_000_000_000)
        out = latenta.bmm_transpose(late.copy_(a), b)
    assert not stream.query()
    latenta.check_indices(stream)
    assert_accurate(out, reference.bmm_transpose(a, b))


@needs_hardware
def test_tensors_on_two_devices_are_refused():
    a = torch.zeros(1, 1, 1)
    with pytest.raises(ValueError, match="b must be on cuda:0 like a, got cpu"):
        latenta.bmm_transpose(a.cuda(), a)
    with pytest.raises(ValueError, match="b must be on cpu like a, got cuda:0"):
        latenta.bmm_transpose(a, a.cuda())


@needs_hardware
def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    random = Random(device="cuda:1")
    a, b = random.normal(70, 1, 64), random.normal(1, 64, 64)
    assert_accurate(latenta.bmm_transpose(a, b), reference.bmm_transpose(a, b))
    assert torch.cuda.current_device() == 0
