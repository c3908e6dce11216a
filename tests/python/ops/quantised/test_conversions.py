"""Every conversion to and from 8 bits, against PyTorch's."""

import pytest
import torch

import latenta
from latenta import Fp8Projection, Int8Projection, LatentCache, StaticInt8Projection
from support import INF, NAN

pytestmark = pytest.mark.usefixtures("backend")

FP8 = torch.float8_e4m3fn
CODES = torch.arange(256, dtype=torch.uint8)
ONE = torch.ones(1)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def stored_as(quant, values):
    options = {"latent_dim": len(values), "rope_dim": 0, "dtype": values.dtype}
    cache = LatentCache.allocate(1, 1, quant=quant, static_scale=1.0, **options)
    latenta.write_cache(values[None], values[None, :0], cache, torch.tensor([0]))
    return cache.latent.flatten()


def around(values):
    return torch.cat([values, *(values.nextafter(torch.tensor(end)) for end in (-INF, INF))])


@pytest.mark.parametrize("stored", [FP8, torch.int8])
def test_all_codes_read_from_a_cache(stored, dtype):
    rope = torch.zeros(1, 1, 0, dtype=dtype)
    cache = LatentCache(CODES.view(stored)[None, None], rope, ONE[None, None])
    got, expected = latenta.read_cache(cache, torch.tensor([0])).latent[0], CODES.view(stored)
    assert_equal(got, expected.to(dtype))
    assert_equal(got.signbit() & ~got.isnan(), expected.float().signbit() & ~got.isnan())


@pytest.mark.parametrize("stored", [FP8, torch.int8])
def test_all_codes_as_values_of_attention(stored, dtype):
    """A sequence has one key, which holds its code in every channel."""
    latent = CODES.view(stored)[:, None, None].repeat(1, 1, 16)
    q = torch.zeros(256, 1, 16, dtype=dtype)
    cache = LatentCache(latent, q[..., :0], ONE, static_scale=True)
    pages = torch.arange(256)[:, None], torch.ones(256, dtype=torch.int32)
    assert_equal(latenta.mla_decode(q, q[..., :0], cache, *pages, scale=1.0).out, latent.to(dtype))


@pytest.mark.parametrize("tokens", [1, 17])
def test_all_codes_as_weights(tokens, dtype):
    weight = CODES.diag().view(FP8)
    out = latenta.project(
        torch.ones(tokens, 256, dtype=dtype), Fp8Projection(weight, torch.ones(2, 2))
    )
    assert_equal(out, CODES.view(FP8).to(dtype).expand(tokens, -1))


def test_fp8_rounds_as_pytorch_does_at_every_code_and_tie():
    sizes = CODES[:127].view(FP8).float()
    values = around(torch.cat([sizes, (sizes[1:] + sizes[:-1]) / 2, torch.tensor([1e-30, 1e-40])]))
    values = torch.cat([values, -values])
    assert_equal(stored_as("fp8", values).view(torch.uint8), values.to(FP8).view(torch.uint8))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_fp8_rounds_every_16_bit_value(narrow):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow)
    assert_equal(stored_as("fp8", values).float(), values.clamp(-448, 448).to(FP8).float())


def test_int8_rounds_half_to_even():
    values = around(torch.arange(-256, 255) / 2)
    assert_equal(stored_as("int8", values), values.round().to(torch.int8))


def test_values_out_of_range_saturate():
    values = torch.tensor([449, 465, 1e30, INF, -500, -INF, NAN])
    assert_equal(stored_as("fp8", values).float(), torch.tensor([448] * 4 + [-448] * 2 + [NAN]))
    assert stored_as("int8", values).tolist() == [127] * 4 + [-128] * 2 + [0]


@pytest.mark.parametrize("dense_along_k", [True, False])
@pytest.mark.parametrize("tokens", [1, 7, 40])
@pytest.mark.parametrize(("a", "w"), [(-128, -128), (-128, 127), (127, -128), (127, 127)])
def test_integer_sums_are_exact_at_the_ends_of_the_range(a, w, tokens, dense_along_k):
    """The bias cancels all but n, which a sum in float32 or a saturated one would lose."""
    depth, rest = 2064, torch.arange(16, dtype=torch.int32)
    weight = torch.full((16, depth), w, dtype=torch.int8)
    weight = weight if dense_along_k else weight.T.contiguous().T
    projection = StaticInt8Projection(weight, ONE.expand(16), ONE, None, rest - a * w * depth)
    out = latenta.project(torch.full((tokens, depth), float(a)), projection)
    assert_equal(out, rest.float().expand(tokens, -1))


def test_the_deepest_integer_sum_and_a_bias_past_32_bits():
    depth, most = 2**17 - 1, torch.tensor([2**31 - 1], dtype=torch.int32)
    weight = torch.full((1, depth), -128, dtype=torch.int8)
    out = latenta.project(
        torch.full((1, depth), -128.0), StaticInt8Projection(weight, ONE, ONE, None, most)
    )
    assert out.item() == torch.tensor(2**14 * depth + 2**31 - 1).float().item()


def test_a_zero_row_gives_zeros_and_nan_stays_in_its_row(dtype):
    x, weight = torch.ones(3, 32, dtype=dtype), torch.ones(4, 32, dtype=torch.int8)
    x[0], x[1, 5] = 0, NAN
    for projection in (
        Int8Projection(weight, ONE.expand(4)),
        StaticInt8Projection(weight, ONE.expand(4), ONE),
    ):
        expected = torch.tensor([[0], [NAN], [32]], dtype=dtype).expand(3, 4)
        torch.testing.assert_close(latenta.project(x, projection), expected, equal_nan=True)
