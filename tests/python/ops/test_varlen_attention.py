import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import latenta
from latenta import reference
from latenta.models.synthetic import Random
from support import (
    NAN,
    assert_same_bits,
    assert_state_accurate,
    assert_surroundings_intact,
    dtypes,
    every_other,
    index_dtypes,
    offsets,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")


@given(
    sequences=st.lists(
        st.tuples(sizes(20, 1, 65, 270), sizes(40, 128, 129, 300, 1100)), max_size=3
    ),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 1, 2, 7]),
    key_width=sizes(40, 64, 192, 300),
    value_width=sizes(40, 64, 128, 130),
    rope=st.one_of(st.none(), st.tuples(sizes(9, 64), st.booleans())),
    sharpness=st.sampled_from([0.1, 1, 6]),
    causal=st.booleans(),
    dtype=dtypes,
    index=index_dtypes,
    seed=seeds,
)
def test_any_shape_and_strides(
    sequences, kv_heads, group, key_width, value_width, rope, sharpness, causal, dtype, index, seed
):
    random = Random(dtype, seed)
    cu_seqlens = [every_other(offsets([each[i] for each in sequences], index)) for i in (0, 1)]
    queries, keys = (int(cu[-1]) for cu in cu_seqlens)

    def normal(*shape):
        return scattered(random.normal(*shape), random)

    q = normal(queries, kv_heads * group, key_width)
    k, v = normal(keys, kv_heads, key_width), normal(keys, kv_heads, value_width)
    options = {"causal": causal}
    if rope is not None:
        options["q_rope"] = normal(*q.shape[:2], rope[0])
        options["k_rope"] = normal(keys, 1 if rope[1] else kv_heads, rope[0])
    options["scale"] = sharpness / max(key_width + (rope[0] if rope else 0), 1) ** 0.5
    out = normal(*q.shape[:2], value_width)
    assert_state_accurate(
        latenta.varlen_attention(q, k, v, *cu_seqlens, out=out, **options),
        reference.varlen_attention(q, k, v, *cu_seqlens, **options),
        reference.varlen_attention(q, k, v.abs(), *cu_seqlens, **options).out,
    )
    assert_surroundings_intact(out)


@pytest.mark.parametrize("scale", [0.01, 0.07, 0.5])
def test_deepseek_prefill(dtype, scale):
    random, cu = Random(dtype), offsets([1300, 70])
    inputs = (*(random.normal(1370, 2, width) for width in (192, 192, 128)), cu, cu)
    assert_state_accurate(
        latenta.varlen_attention(*inputs, scale=scale),
        reference.varlen_attention(*inputs, scale=scale),
    )


def test_grouped_heads_follow_pytorch():
    random, cu = Random(torch.float32), offsets([50])
    q, k, v = random.normal(50, 6, 32), random.normal(50, 2, 32), random.normal(50, 2, 48)
    theirs = scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), is_causal=True, scale=0.3, enable_gqa=True
    )
    ours = latenta.varlen_attention(q, k, v, cu, cu, scale=0.3).out
    torch.testing.assert_close(ours, theirs.transpose(0, 1))


@pytest.mark.parametrize("starts", [None, [7, 0, 200, 59]])
def test_padded_keys_give_the_bits_of_packed_ones(dtype, starts):
    random, lengths, cu_q = Random(dtype), [5, 200, 0, 141], offsets([5, 30, 2, 1])
    packed = [random.normal(sum(lengths), *shape) for shape in ((2, 40), (2, 33), (1, 8))]
    padded = [torch.full((4, x.shape[1], 200, x.shape[2]), NAN, dtype=dtype) for x in packed]
    for target, source in zip(padded, packed, strict=True):
        for b, rows in enumerate(source.split(lengths)):
            start = starts[b] if starts else 0
            target[b, :, start : start + len(rows)] = rows.transpose(0, 1)
    q, options = random.normal(38, 4, 40), {"q_rope": random.normal(38, 4, 8), "scale": 0.2}
    expected = latenta.varlen_attention(
        q, *packed[:2], cu_q, offsets(lengths), k_rope=packed[2], **options
    )

    options |= {"k_lens": torch.tensor(lengths), "k_starts": starts and torch.tensor(starts)}
    inputs = (q, *padded[:2], cu_q, None)
    state = latenta.varlen_attention(*inputs, k_rope=padded[2], **options)
    assert_same_bits(state, expected)
    assert_state_accurate(state, reference.varlen_attention(*inputs, k_rope=padded[2], **options))
