"""Which formats tensor cores take, and that their loaders read each code exactly."""

from functools import partial

import pytest
import torch
from gpu_caches import BF16, CACHES, FP8, FP16, LENGTH, PAGE, PAGES, allocated, decode_from, named

import latenta
from gpus import EMULATED, emulator, needs_emulation
from latenta import LatentCache, reference
from latenta.models.synthetic import Random
from support import assert_state_accurate, in_strips

pytestmark = pytest.mark.usefixtures("gpu")

# No supported model keeps one of these on a GPU.
FOR_THE_GENERAL_KERNEL = {
    "float32": partial(allocated, dtype=torch.float32),
    "a latent above 512": partial(allocated, latent_dim=576),
    "float32 scales for 64 channels": partial(allocated, quant="fp8", groups=8),
    "e8m0 scales under float16": partial(named, "528", 528, FP16),
    "584 in pages of an odd size": partial(named, "584", 584, page=1),
    "q8_0": partial(named, "q8_0", 18 * 34, rope_dim=64),
    "q4_0": partial(named, "q4_0", 18 * 18, rope_dim=64),
}


def products_of(function, *inputs, **options):
    """Checks a call against its reference, and returns the count of its `mma`."""
    before = emulator.settings.statistics.mma if EMULATED else -1
    state = getattr(latenta, function)(*inputs, **options)
    assert_state_accurate(state, getattr(reference, function)(*inputs, **options))
    return (emulator.settings.statistics.mma if EMULATED else 0) - before


@pytest.mark.parametrize("heads", [5, 24, 70])
@pytest.mark.parametrize("form", CACHES)
def test_a_latent_cache_is_multiplied_on_tensor_cores(form, heads):
    assert products_of("mla_decode", *decode_from(CACHES[form](), heads), scale=0.1) > 0


@needs_emulation
@pytest.mark.parametrize("form", FOR_THE_GENERAL_KERNEL)
def test_these_still_take_the_general_kernel(form):
    inputs = decode_from(FOR_THE_GENERAL_KERNEL[form](), 5)
    assert products_of("mla_decode", *inputs, scale=0.1) == 0


@pytest.mark.parametrize("form", ["plain", "fp8", "int8 nz"])
def test_int8_queries_are_multiplied_on_tensor_cores(form):
    q, *others = decode_from(CACHES[form](), 20)
    q_scale = torch.linspace(0.02, 0.05, 20)[None]
    codes = (q * 30).clamp(-128, 127).to(torch.int8)
    assert products_of("mla_decode", codes, *others, scale=0.1, q_scale=q_scale) > 0


@pytest.mark.parametrize("nz", [False, True], ids=["rows", "nz"])
@pytest.mark.parametrize("storage", [None, FP8, torch.int8], ids=["plain", "fp8", "int8"])
@pytest.mark.parametrize(
    ("group", "width", "dtype"), [(3, 64, FP16), (7, 128, BF16), (40, 128, FP16), (2, 256, BF16)]
)
def test_grouped_query_caches_are_multiplied_on_tensor_cores(group, width, dtype, storage, nz):
    random, options = Random(dtype), {"scale": width**-0.5}
    both = list(random.normal(2, PAGES, PAGE, 2, width))
    if storage is not None:
        both = [(30 * x).clamp(-127, 127).to(storage) for x in both]
        scales = 0.02 + 0.02 * random.normal(2, PAGES, PAGE, 2, -(-width // 128)).float().abs()
        options |= {"k_scale": scales[0], "v_scale": scales[1]}
    both = [in_strips(x) for x in both] if nz else both
    q, table = random.normal(1, 2 * group, width), random.permutation(PAGES)[None]
    assert products_of("paged_attention", q, *both, table, torch.tensor([LENGTH]), **options) > 0


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("storage", [FP8, torch.int8])
def test_each_code_is_widened_exactly(storage, dtype):
    """With a single key, the result is its row."""
    codes = torch.arange(256, dtype=torch.uint8).view(storage)
    codes = codes.view(torch.uint8).masked_fill(codes.float().isnan(), 0).view(storage)
    zeros = torch.zeros(1, 1, 256, dtype=dtype)
    cache = LatentCache(codes.view(1, 1, 256), zeros[..., :0], torch.ones(1, 1, 1))
    first = torch.tensor([[0]]), torch.tensor([1])
    out = latenta.mla_decode(zeros, zeros[..., :0], cache, *first, scale=1.0).out
    assert out.flatten().tolist() == codes.float().tolist()


@pytest.mark.parametrize("form", ["fp8", "584", "352"])
def test_a_nan_or_a_missing_page_spoils_the_result(form):
    *queries, cache, table, length = decode_from(CACHES[form](), 5)
    missing = table.index_fill(1, torch.tensor(2), 99)
    assert latenta.mla_decode(*queries, cache, missing, length, scale=0.1).out.isnan().all()
    with pytest.raises(ValueError, match="block_table"):
        latenta.check_indices()
    cache.latent.view(torch.uint8)[table[0, 0], 0, 256 if form == "352" else 21] = 0x7F
    assert latenta.mla_decode(*queries, cache, table, length, scale=0.1).out.isnan().all()


@needs_emulation
@pytest.mark.parametrize("form", ["fp8", "584"])
def test_rounded_probabilities_take_a_third_fewer_products(form):
    inputs, counts = decode_from(CACHES[form](), 16), [0]
    for rounds in (False, True):
        latenta.mla_decode(*inputs, scale=0.1, round_probabilities=rounds)
        counts.append(emulator.settings.statistics.mma)
    assert (counts[2] - counts[1]) / counts[1] == pytest.approx(68 / 100)


@needs_emulation
def test_every_warp_computes_in_grouped_query_decode():
    random = Random()
    k, v = random.normal(2, 4, PAGE, 1, 128)
    inputs = random.normal(1, 7, 128), k, v, random.permutation(4)[None], torch.tensor([64])
    # Each 16 x 16 values take two `mma`: once for the keys, and twice for the values.
    assert products_of("paged_attention", *inputs, scale=0.1) == 4 * 8 * 2 * 3
    assert max(threads for threads, _ in emulator.runtime.blocks if threads < 256) == 4 * 32
