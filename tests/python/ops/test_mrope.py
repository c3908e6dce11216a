import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import reference
from latenta.models.synthetic import Random
from support import (
    NAN,
    assert_accurate,
    assert_same_bits,
    assert_surroundings_intact,
    dtypes,
    every_other,
    index_dtypes,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")

both_ops = pytest.mark.parametrize(
    "op", [latenta.mrope, reference.mrope], ids=["kernel", "reference"]
)
pairings = pytest.mark.parametrize("pairing", ["halves", "adjacent"])


@given(
    tokens=sizes(9, 70),
    heads=st.tuples(sizes(5, 28), st.one_of(st.none(), sizes(3, 9))),
    sections=st.tuples(sizes(9, 16, 24, 260), sizes(9, 24), sizes(9, 24)),
    unrotated=st.tuples(sizes(3, 0, 64), sizes(3, 0)),
    flags=st.tuples(st.booleans(), st.booleans()),
    pairing=st.sampled_from(["halves", "adjacent"]),
    alignment=st.sampled_from([1, 8]),
    dtype=dtypes,
    table_dtype=dtypes,
    index=index_dtypes,
    seed=seeds,
)
def test_any_shape_and_strides(
    tokens, heads, sections, unrotated, flags, pairing, alignment, dtype, table_dtype, index, seed
):
    random, width = Random(dtype, seed), 2 * sum(sections)
    tensors = [
        None
        if count is None
        else scattered(random.normal(tokens, count, width + rest), random, alignment)
        for count, rest in zip(heads, unrotated, strict=True)
    ]
    before = [x if x is None else x.double() for x in tensors]
    exact = [x if x is None else x.clone() for x in before]
    positions = torch.randint(50, (3, tokens), generator=random.generator).to(index)
    inputs = (
        every_other(positions if flags[0] else positions[0]),
        scattered(latenta.rope_table(50, width, theta=30.0).to(table_dtype), random),
    )
    options = {"sections": sections, "interleave_sections": flags[1], "pairing": pairing}
    assert latenta.mrope(*tensors, *inputs, **options) is None
    reference.mrope(*exact, *inputs, **options)
    for got, truth, given_ in zip(tensors, exact, before, strict=True):
        if got is not None:
            assert_accurate(got, truth, given_.abs() * math.sqrt(2))
            assert torch.equal(got[..., width:].double(), given_[..., width:])
            assert_surroundings_intact(got)


@both_ops
@pytest.mark.parametrize(
    ("pairing", "expected"),
    [("halves", [0.5403, 0, 0.8415, 0]), ("adjacent", [0.5403, 0.8415, 0, 0])],
)
def test_rotation_by_one_radian(op, pairing, expected):
    q = torch.tensor([[[1.0, 0, 0, 0]]])
    op(q, None, torch.tensor([1]), latenta.rope_table(2, 4, theta=1.0), pairing=pairing)
    assert q.flatten().tolist() == pytest.approx(expected, abs=1e-4)


@both_ops
@pairings
@pytest.mark.parametrize(
    ("interleaved", "angles"), [(False, [1, 1, 1, 1, 2, 3]), (True, [1, 2, 3, 1, 1, 1])]
)
def test_each_frequency_follows_its_own_row_of_positions(op, pairing, interleaved, angles):
    q, k = torch.zeros(2, 1, 1, 12)

    def pairs(x):
        return x.view(2, 6) if pairing == "halves" else x.view(6, 2).T

    pairs(q)[0] = pairs(k)[0] = 1
    table = latenta.rope_table(4, 12, theta=1.0)
    op(
        q,
        k,
        torch.tensor([[1], [2], [3]]),
        table,
        sections=(4, 1, 1),
        interleave_sections=interleaved,
        pairing=pairing,
    )
    for cos, sin in (pairs(q), pairs(k)):
        assert sin.atan2(cos).tolist() == pytest.approx(angles, abs=1e-6)


@pairings
def test_the_last_channels_through_a_view(dtype, pairing):
    whole = Random(dtype).normal(2, 3, 192)
    expected, packed = whole.clone(), whole[..., 128:].contiguous()
    for view in (whole[..., 128:], packed):
        latenta.mrope(view, None, torch.tensor([3, 8]), latenta.rope_table(9, 64), pairing=pairing)
    assert not torch.equal(whole, expected)
    expected[..., 128:] = packed
    assert_same_bits([whole], [expected])


@pytest.mark.parametrize(("sections", "interleaved"), [((16, 24, 24), False), ((24, 20, 20), True)])
def test_slices_of_a_fused_projection_in_qwens_shape(dtype, sections, interleaved):
    random = Random(dtype)
    fused = random.normal(300, 36, 128)
    exact, values = fused.double(), fused[:, 32:].clone()
    inputs = random.permutation(900).view(3, 300), latenta.rope_table(900, 128, theta=1e6)
    for op, each in ((latenta.mrope, fused), (reference.mrope, exact)):
        op(
            each[:, :28],
            each[:, 28:32],
            *inputs,
            sections=sections,
            interleave_sections=interleaved,
        )
    assert_accurate(fused, exact)
    assert_same_bits([fused[:, 32:]], [values])


@pairings
def test_ties_round_to_even(dtype, pairing):
    q = Random(dtype).normal(1, 8, 128)
    expected = (1.5 * q.float()).to(dtype)
    stretch = torch.tensor([[1.5] * 64 + [0.0] * 64])
    latenta.mrope(q, None, torch.tensor([0]), stretch, pairing=pairing)
    assert torch.equal(q, expected)


@pairings
def test_a_nan_stays_within_its_pair(dtype, pairing):
    q = torch.ones(1, 2, 40, dtype=dtype)
    q[0, 0, 3] = NAN
    latenta.mrope(q, None, torch.tensor([1]), latenta.rope_table(2, 36), pairing=pairing)
    assert q.isnan().flatten().nonzero().flatten().tolist() == (
        [3, 21] if pairing == "halves" else [2, 3]
    )


def test_1025_equal_tokens_give_equal_rows(dtype):
    q = Random(dtype).normal(1, 1, 80).repeat(1025, 3, 1)
    latenta.mrope(q, None, torch.full((1025,), 5), latenta.rope_table(9, 80))
    assert_same_bits([q], [q[:1, :1].expand_as(q).contiguous()])


def test_the_thread_count_changes_no_bit(dtype, set_threads):
    results = []
    for threads in (1, 3, 17):
        set_threads(threads)
        results.append(Random(dtype).normal(200, 8, 128))
        latenta.mrope(results[-1], None, torch.arange(200), latenta.rope_table(200, 128))
    assert_same_bits(results[1:], results[:-1])


def test_a_token_beyond_two_to_the_32_bytes():
    # Only the rows in use are ever touched, so the rest takes no memory.
    q = torch.empty(2**31 + 8, dtype=torch.bfloat16).as_strided((2, 1, 8), (2**31, 8, 1)).fill_(1)
    latenta.mrope(q, None, torch.tensor([1, 1]), latenta.rope_table(2, 8))
    assert q[0, 0, 0] != 1
    assert_same_bits([q[0]], [q[1]])
