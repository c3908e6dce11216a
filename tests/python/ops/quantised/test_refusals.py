"""A quantised tensor without its scale, or with a wrong one, is refused by name."""

from dataclasses import replace

import pytest
import torch

import latenta
from calls import SHAPE, valid_call
from latenta import Fp8Projection, Int8Projection, LatentCache, Projection, StaticInt8Projection
from latenta.backends.dispatch import ENTRIES
from latenta.models.synthetic import Random

FP8 = torch.float8_e4m3fn
CODES, ROPE, BYTES = (
    torch.zeros(2, 4, 8).to(FP8),
    torch.zeros(2, 4, 2),
    torch.zeros(2, 4, 656).byte(),
)
ONES = torch.ones


@pytest.mark.parametrize(
    ("error", "pattern", "make"),
    [
        (ValueError, "scale must be given", lambda: LatentCache(CODES, ROPE)),
        (
            ValueError,
            r"scale must have shape \[2, 4, groups\]",
            lambda: LatentCache(CODES, ROPE, ONES(1)),
        ),
        (
            ValueError,
            r"split C=8 evenly, got \[2, 4, 3\]",
            lambda: LatentCache(CODES, ROPE, ONES(2, 4, 3)),
        ),
        (
            ValueError,
            "scale must broadcast",
            lambda: LatentCache(CODES, ROPE, ONES(3, 2), static_scale=True),
        ),
        (
            TypeError,
            "scale must be float32",
            lambda: LatentCache(CODES, ROPE, ONES(2, 4, 1).half()),
        ),
        (TypeError, "must both be", lambda: LatentCache(CODES, CODES, ONES(2, 4, 1))),
        (
            TypeError,
            "must both be",
            lambda: LatentCache(ROPE.to(torch.float8_e5m2), ROPE, ONES(2, 4, 1)),
        ),
        (
            ValueError,
            "quant must be 'fp8' or 'int8', got 'int4'",
            lambda: LatentCache.allocate(1, 1, quant="int4"),
        ),
        (
            ValueError,
            "groups must split",
            lambda: LatentCache.allocate(1, 1, quant="fp8", groups=3),
        ),
        (ValueError, "groups must be left out", lambda: LatentCache.allocate(1, 1, groups=4)),
        (
            ValueError,
            "static_scale must be positive",
            lambda: LatentCache.allocate(1, 1, quant="fp8", static_scale=0),
        ),
        (
            ValueError,
            "format must be 'fp8' or 'int8', got None",
            lambda: LatentCache.from_packed(BYTES[..., :576]),
        ),
        (
            ValueError,
            "must have 592 bytes a token, got 656",
            lambda: LatentCache.from_packed(BYTES, rope_dim=32),
        ),
        (
            ValueError,
            "multiples of 4 bytes",
            lambda: LatentCache.from_packed(torch.zeros(1, 2, 657).byte()[..., 1:]),
        ),
        (
            ValueError,
            "format must be left out",
            lambda: LatentCache.from_packed(ROPE, latent_dim=1, format="fp8"),
        ),
    ],
)
def test_a_bad_cache(error, pattern, make):
    with pytest.raises(error, match=f"^LatentCache.*{pattern}"):
        make()


@pytest.mark.parametrize(
    ("error", "pattern", "operands"),
    [
        (ValueError, "cache.scale must be given", (CODES, ROPE)),
        (ValueError, "cache.scale must be left out", (CODES.float(), ROPE, ONES(2, 4, 1))),
        (ValueError, "cache.scale must have shape", (CODES, ROPE, ONES(2, 3, 1))),
        (ValueError, "groups that split C=8 evenly, got 3", (CODES, ROPE, ONES(2, 4, 3))),
        (
            ValueError,
            "cache.scale is written, so its elements",
            (CODES, ROPE, ONES(1).expand(2, 4, 1)),
        ),
        (ValueError, "cache.scale is written, .* with cache.rope", (CODES, ROPE, ROPE)),
    ],
)
def test_the_registered_operators_check_a_cache_themselves(error, pattern, operands):
    rows, slots = (ONES(1, 8), ONES(1, 2)), torch.tensor([0])
    cache = dict(zip(("latent", "rope", "scale"), operands, strict=False))
    with pytest.raises(error, match=pattern):
        ENTRIES["write_cache"](operands, latent=rows[0], rope=rows[1], cache=cache, slots=slots)
    assert not CODES.float().any()
    assert not ROPE.any()


def int8(*shape):
    return torch.zeros(shape, dtype=torch.int8)


@pytest.mark.parametrize(
    ("error", "pattern", "projection"),
    [
        (TypeError, "with its scale", Projection(int8(20, 24))),
        (TypeError, "with its scale", Projection(int8(20, 24).to(FP8))),
        (TypeError, "scale must be a Tensor, got NoneType", Int8Projection(int8(20, 24), None)),
        (TypeError, "weight must be torch.float8_e4m3fn", Fp8Projection(int8(20, 24), ONES(1, 1))),
        (
            ValueError,
            r"scale must .*shape \[.*1, .*1\].*got .*\[20, 1\]",
            Fp8Projection(int8(20, 24).to(FP8), ONES(20, 1)),
        ),
        (
            ValueError,
            r"scale must .*shape \[.*20\].*got .*\[19\]",
            Fp8Projection(int8(20, 24).to(FP8), ONES(19)),
        ),
        (
            ValueError,
            r"scale must .*shape .*got .*\[20, 1\]",
            Int8Projection(int8(20, 24), ONES(20, 1)),
        ),
        (TypeError, "scale must be .*float32", Int8Projection(int8(20, 24), ONES(20).half())),
        (
            ValueError,
            "input_scale must .*shape",
            StaticInt8Projection(int8(20, 24), ONES(20), ONES(24)),
        ),
        (
            TypeError,
            "int_bias must be .*int32",
            StaticInt8Projection(int8(20, 24), ONES(20), ONES(1), None, ONES(20)),
        ),
    ],
)
def test_a_bad_projection(error, pattern, projection):
    with pytest.raises(error, match=f"^project: projection.*{pattern}"):
        latenta.project(ONES(3, 24), projection)
    with pytest.raises(error, match=f"^MLAWeights: kv_down.*{pattern}"):
        replace(Random(torch.float32).weights(SHAPE), kv_down=projection)


def test_limits_of_int8():
    with pytest.raises(ValueError, match="at most 131071 inputs in int8, got 131072"):
        latenta.project(ONES(1, 2**17), Int8Projection(int8(1, 2**17), ONES(1)))
    with pytest.raises(ValueError, match=r"projection\.scale must be given with a weight of int8"):
        ENTRIES["project"](
            (), x=ONES(1, 1, 4), projection={"weight": int8(2, 4)}, out=ONES(1, 1, 2)
        )
    with pytest.raises(TypeError, match="kv_up must not be static"):
        replace(
            Random().weights(SHAPE), kv_up=StaticInt8Projection(int8(28, 16), ONES(28), ONES(1))
        )


@pytest.mark.parametrize(
    ("error", "pattern", "changes"),
    [
        (TypeError, "b must be float8_e4m3fn, got float32", {"b": ONES(2, 8, 16)}),
        (ValueError, "one for each of the 2 heads, got 3", {"b_scale": ONES(3)}),
        (ValueError, "b_scale must have shape", {"b_scale": ONES(2, 16)}),
        (TypeError, "b_scale must be a number, got NoneType", {"b_scale": None}),
        (TypeError, "b_scale must be float32", {"b_scale": ONES(2).double()}),
        (ValueError, "group_size must be at least 1, got 0", {"group_size": 0}),
    ],
)
def test_a_bad_fp8_product(error, pattern, changes):
    with pytest.raises(error, match=f"^bmm_transpose_fp8: .*{pattern}"):
        latenta.bmm_transpose_fp8(**valid_call("bmm_transpose_fp8") | changes)


@pytest.mark.parametrize(
    ("pattern", "form", "calibration"),
    [
        ("form must be in", "int4", None),
        ("calibration must be given exactly", "int8_static", None),
        ("calibration must be given exactly", "fp8", ONES(1, 24)),
        (r"calibration must be finite, of shape \[T, 24\]", "int8_static", ONES(1, 23)),
        ("calibration must be finite", "int8_static", ONES(1, 24) / 0),
    ],
)
def test_a_bad_request_to_quantize(pattern, form, calibration):
    with pytest.raises(ValueError, match=f"^MLAWeights.quantize: {pattern}"):
        Random().weights(SHAPE).quantize(form, calibration=calibration)
