from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import latenta
from latenta import LatentCache, Projection, reference
from latenta.models.synthetic import LayerShape, Random
from latenta.ops.project import project_heads
from latenta.reference.accuracy import row_errors
from latenta.weights import quantization
from latenta.weights.mla import FORMS
from latenta.weights.projections import mapped
from preprocessing import assert_no_worse
from support import (
    assert_accurate,
    assert_same_bits,
    assert_surroundings_intact,
    dtypes,
    every_other,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")

fewer = settings(max_examples=settings().max_examples // 2)


def uneven(random, rows, columns):
    """Neighbouring blocks and rows differ in size, so that a wrong scale shows."""
    down, across = (1 + torch.arange(count) // 128 % 3 for count in (rows, columns))
    sizes = down[:, None] * across * (1 + torch.arange(rows)[:, None] % 2) / (8 * columns**0.5 + 8)
    return (random.normal(rows, columns) * sizes).to(random.dtype)


def in_form(form, plain, inputs):
    if form == "int8_static":  # Half of the range, so that inputs saturate
        return quantization.to_static_int8(plain, torch.cat([inputs.flatten() / 2, torch.ones(1)]))
    if form == "fp8 by output":
        codes, scale = quantization.quantize(plain.weight, torch.float8_e4m3fn, (1,))
        return latenta.Fp8Projection(codes, scale[:, 0], plain.bias)
    return {"fp8": quantization.to_fp8, "int8": quantization.to_int8}.get(form, lambda x: x)(plain)


def laid_out(projection, layout, random):
    def place(tensor):
        if tensor.dtype in (torch.float32, torch.int32) and tensor is not projection.weight:
            return every_other(tensor) if tensor is not projection.bias else tensor
        if tensor.dim() == 2 and layout == "transposed":
            return tensor.T.contiguous().T
        return scattered(tensor, random) if layout == "scattered" else tensor

    return (
        projection
        if layout == "dense"
        else projection._make(x if x is None else place(x) for x in projection)
    )


layouts = st.sampled_from(["dense", "dense", "transposed", "scattered"])


@given(
    tokens=sizes(9, 1, 17, 33, 70),
    inputs=sizes(40, 128, 144, 272, 300, 640),
    outputs=sizes(40, 64, 144, 300),
    form=st.sampled_from(["plain", "fp8 by output", *FORMS]),
    flags=st.tuples(st.booleans(), st.booleans()),
    layout=layouts,
    dtype=dtypes,
    seed=seeds,
)
def test_project(tokens, inputs, outputs, form, flags, layout, dtype, seed):
    random, (biased, wide) = Random(dtype, seed), flags
    x = scattered(random.normal(tokens, inputs), random, 8)
    plain = Projection(uneven(random, outputs, inputs), random.normal(outputs) if biased else None)
    projection = laid_out(in_form(form, plain, x), layout, random)
    out = scattered(torch.zeros(tokens, outputs, dtype=torch.float32 if wide else dtype), random)
    latenta.project(x, projection, out=out)
    exact = reference.project(x, projection)
    assert_accurate(out, exact, exact.abs() + 1)
    assert_surroundings_intact(out)


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 16528), (3, 4400), (9, 4400), (2051, 16)])
@pytest.mark.parametrize("form", FORMS)
def test_more_inputs_or_tokens_than_one_pass_takes(tokens, inputs, form):
    random = Random()
    x = random.normal(tokens, inputs)
    projection = in_form(form, Projection(uneven(random, 32, inputs)), x)
    out = latenta.project(x, projection, out_dtype=torch.float32)
    assert_accurate(out, reference.project(x, projection))


@given(
    tokens=sizes(5, 1, 20, 70),
    heads=st.integers(1, 3),
    rows=st.sampled_from([(0, 32, 32), (0, 128, 256), (128, 128, 256), (40, 96, 200), (3, 37, 41)]),
    columns=st.sampled_from([32, 136, 272]),
    form=st.sampled_from(["fp8", "fp8 by output", "int8"]),
    transposed=st.booleans(),
    layout=layouts,
    dtype=dtypes,
    seed=seeds,
)
def test_each_heads_rows(tokens, heads, rows, columns, form, transposed, layout, dtype, seed):
    random, (first, count, each) = Random(dtype, seed), rows
    plain = Projection(uneven(random, heads * each, columns))
    projection = laid_out(in_form(form, plain, None), layout, random)
    b = quantization.dequantize(projection, torch.float64).view(heads, each, columns)
    b = b[:, first : first + count] if transposed else b[:, first : first + count].mT
    x = random.normal(tokens, heads, b.shape[1])
    out = project_heads(x, projection, range(first, first + count), transposed)
    assert_accurate(out, reference.bmm_transpose(x, b))


@given(
    tokens=sizes(6, 1, 20, 70),
    heads=st.integers(0, 3),
    depth=sizes(40, 128, 208, 512),
    width=st.sampled_from([0, 5, 32, 80, 128]),
    group_size=st.sampled_from([1, 7, 48, 64, 128, 128, 192, 2**40]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dtype=dtypes,
    seed=seeds,
)
def test_bmm_transpose_fp8(tokens, heads, depth, width, group_size, flags, dtype, seed):
    random, (dense_along_k, per_head, wide) = Random(dtype, seed), flags
    a = random.normal(tokens, heads, depth) * (1 + torch.arange(depth) // 50 % 4)
    a[:1, :, :128] = 0
    b = (random.normal(heads, depth, width) * 40).to(torch.float8_e4m3fn)
    b = b.mT.contiguous().mT if dense_along_k else b
    b_scale = every_other(random.normal(heads).float() / 100) if per_head else 0.013
    out = torch.zeros(tokens, heads, width, dtype=torch.float32 if wide else dtype)
    out = scattered(out, random)
    latenta.bmm_transpose_fp8(scattered(a, random, 8), b, b_scale, group_size=group_size, out=out)
    exact, magnitude = (
        reference.bmm_transpose_fp8(*pair, b_scale, group_size=group_size)
        for pair in ((a, b), (a.abs(), b.float().abs().to(b.dtype)))
    )
    assert_accurate(out, exact, magnitude)
    assert_surroundings_intact(out)


@fewer
@given(
    tokens=st.sampled_from([1, 3, 9, 40]),
    shape=st.builds(
        LayerShape,
        hidden=st.sampled_from([37, 272]),
        query_rank=st.sampled_from([None, 48, 144]),
        heads=st.sampled_from([1, 3]),
        latent=st.sampled_from([40, 256]),
        rope=st.sampled_from([0, 64]),
        nope=st.sampled_from([32, 72]),
        value=st.just(24),
    ),
    forms=st.tuples(*[st.sampled_from(["plain", *FORMS])] * 4),
    flags=st.tuples(*[st.booleans()] * 3),
    dtype=dtypes,
    seed=seeds,
)
def test_preprocess_with_any_mix_of_forms(tokens, shape, forms, flags, dtype, seed):
    random, (bias, absorb, transposed) = Random(dtype, seed), flags
    plain, hidden = random.weights(shape, bias=bias), random.normal(tokens, shape.hidden)
    every = {
        form: plain.quantize(form, calibration=hidden if "static" in form else None)
        for form in FORMS
    }
    names = ("q_down", "q_up", "kv_down", "kv_up")
    parts = {
        name: getattr(every.get(form, plain), name) for name, form in zip(names, forms, strict=True)
    }
    weights = replace(plain, **parts).map(
        lambda x: x.T.contiguous().T if transposed and x.dim() == 2 else x
    )
    cos_sin, places = latenta.rope_table(tokens, shape.rope), torch.arange(tokens)

    def run(op, cache_dtype, **options):
        widths = {"latent_dim": shape.latent, "rope_dim": shape.rope}
        cache = LatentCache.allocate(1, tokens, dtype=cache_dtype, **widths)
        inputs = hidden, weights, cos_sin, places, cache, places
        q, q_rope, q_inner = op(*inputs, absorb=absorb, **options)
        if q_inner is not None and op is reference.mla_preprocess:
            # The last bit of q_inner can change its code, so the rest starts from the kernel's.
            no_keys = Projection(hidden.new_zeros(shape.latent + shape.rope, shape.query_rank))
            rest = replace(weights, q_down=None, q_norm=None, kv_down=no_keys)
            q, q_rope, _ = op(
                got[-1], rest, cos_sin, places, cache, places * 0 - 1, absorb=absorb, **options
            )
        return [x for x in (q, q_rope, cache.latent, cache.rope, q_inner) if x is not None]

    got = run(latenta.mla_preprocess, dtype)
    exact, unfused = (
        run(reference.mla_preprocess, torch.float32),
        run(reference.mla_preprocess, dtype, dtype=dtype),
    )
    assert_no_worse(got, unfused, exact, weights)


@pytest.mark.parametrize("static", [None, 0.004], ids=["dynamic", "static"])
@pytest.mark.parametrize("quant", ["fp8", "int8"])
@pytest.mark.parametrize("form", ["plain", *FORMS])
def test_preprocess_into_any_cache(form, quant, static, dtype):
    random, slots = Random(dtype), torch.tensor([4, -1, 0])
    weights = replace(
        random.weights(LayerShape(48, 32, 2, 256, 32, 32, 8), bias=True), latent_scale=0.7
    )
    hidden = random.normal(3, 48)
    if form != "plain":
        weights = weights.quantize(form, calibration=hidden if "static" in form else None)
    options = {"latent_dim": 256, "rope_dim": 32}
    plain, ours = (
        LatentCache.allocate(1, 5, dtype=dtype, **options, **more)
        for more in ({}, {"quant": quant, "static_scale": static})
    )
    exact = LatentCache.allocate(
        1, 5, dtype=torch.float32, quant=quant, static_scale=static, **options
    )
    inputs = hidden, weights, latenta.rope_table(3, 32), torch.arange(3)
    reference.mla_preprocess(*inputs, exact, slots)
    assert_same_bits(
        *([*latenta.mla_preprocess(*inputs, cache, slots), cache.rope] for cache in (plain, ours))
    )
    assert (
        row_errors(
            ours.scale.view(-1, 1) if static else ours.scale,
            exact.scale.view(-1, 1) if static else exact.scale,
        ).max()
        <= 1
    )
    # A value within rounding of a tie may take the other code.
    apart = (ours.latent.view(torch.int8).int() - exact.latent.view(torch.int8)).abs()
    assert apart.max() <= 1
    assert apart.sum() <= 2


def test_equal_tokens_give_equal_rows():
    random = Random()
    x = random.normal(1, 48).expand(1025, -1)
    for form in FORMS:
        out = latenta.project(
            x, mapped(in_form(form, Projection(uneven(random, 32, 48)), x), torch.clone)
        )
        assert_same_bits([out], [out[:1].expand_as(out)])
