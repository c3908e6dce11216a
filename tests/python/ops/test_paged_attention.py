import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import reference
from latenta.models.synthetic import Random
from support import (
    assert_same_bits,
    assert_state_accurate,
    chunks,
    dtypes,
    in_strips,
    index_dtypes,
    offsets,
    paged,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")


def caches_of(random, lengths, page_size, heads, *widths):
    """One for each width, on shuffled pages among poison; then the table and the lengths."""
    rows = [random.normal(length, heads * sum(widths)) for length in lengths]
    cache, table, lengths = paged(rows, page_size, heads * sum(widths), random)
    return *cache.latent.unflatten(2, (heads, sum(widths))).split(widths, 3), table, lengths


def check(q, k, v, *pages, **options):
    got = latenta.paged_attention(q, k, v, *pages, **options)
    exact, magnitude = (reference.paged_attention(q, k, x, *pages, **options) for x in (v, v.abs()))
    assert_state_accurate(got, exact, magnitude.out)
    return got


@given(
    seed=seeds,
    dtype=dtypes,
    index_dtype=index_dtypes,
    sequences=st.lists(st.tuples(sizes(4, 19), sizes(40, 129)), min_size=1, max_size=3),
    page_size=st.sampled_from([1, 7, 16, 128]),
    key_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 7, 20]),
    widths=st.one_of(
        st.tuples(chunks(40, 128), chunks(40, 128), chunks(8, 16)), st.tuples(*[sizes(21, 33)] * 3)
    ),
    causal=st.booleans(),
)
def test_any_shape(
    seed, dtype, index_dtype, sequences, page_size, key_heads, group, widths, causal
):
    random, (counts, lengths) = Random(dtype, seed), zip(*sequences, strict=True)
    k, v, rope, table, lengths = caches_of(random, lengths, page_size, key_heads, *widths)
    q, q_rope = (random.normal(sum(counts), key_heads * group, widths[i]) for i in (0, 2))
    options = {"cu_seqlens_q": offsets(counts, index_dtype), "causal": causal, "scale": 0.3}
    if widths[2]:
        options |= {"q_rope": q_rope, "rope_cache": rope[:, :, : key_heads if seed % 2 else 1]}
    inputs = (scattered(x, random, 8) for x in (q, k, v))
    check(*inputs, table.to(index_dtype), lengths.to(index_dtype), **options)


@pytest.mark.parametrize("group", range(1, 9))
def test_a_few_rows_over_every_length_of_a_tile(dtype, group):
    """These are read as eight streams, of which some may be shorter or empty."""
    random, lengths = Random(dtype, group), [*range(1, 18), 57, 63, 64, 65, 200]
    k, v, *pages = caches_of(random, lengths, 7, 2, 64, 96)
    for caches in ((k, v), (k.contiguous(), v.contiguous())):
        check(random.normal(len(lengths), 2 * group, 64), *caches, *pages, scale=0.5, window=150)


def test_qwens_heads_over_a_context_that_is_split(kernels):
    random = Random()
    inputs = random.normal(2, 14, 128), *caches_of(random, [1100, 3], 128, 2, 128, 128)
    check(*inputs, scale=0.3, sink=random.normal(14).float())
    assert kernels == {"paged_attention": 1}


@pytest.mark.parametrize(
    ("key_heads", "group", "tokens", "width"),
    [(3, 3, 1, 64), (6, 5, 1, 72), (20, 1, 2, 8), (2, 4, 4, 64)],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_adjacent_key_heads_give_the_bits_of_separate_ones(
    set_threads, dtype, key_heads, group, tokens, width, has_bias
):
    """A CPU's task takes several key heads only if they are adjacent."""
    random, heads = Random(dtype), key_heads * group
    k, v, *pages = caches_of(random, [1100, 70], 16, key_heads, width, width)
    q = random.normal(tokens + 1, heads, width)
    options = {"scale": 0.2, "cu_seqlens_q": offsets([tokens, 1])}
    if has_bias:
        options["bias"] = random.normal(1, heads, tokens, pages[0].shape[1] * 16)
        options["bias"][:, :group, :, :130] = -torch.inf  # One key head skips its first tiles.
    set_threads(1)
    separate = check(q, k, v, *pages, **options)
    for threads in (1, 2, 3):
        set_threads(threads)
        adjacent = latenta.paged_attention(q, k.contiguous(), v.contiguous(), *pages, **options)
        assert_same_bits(adjacent, separate)


@pytest.mark.parametrize("group", [1, 7, 16, 40])
def test_the_nz_layout(dtype, group):
    random = Random(dtype)
    *plain, table, lengths = caches_of(random, [150, 37], 48, 2, 80, 48, 16)
    k, v, rope = map(in_strips, plain)
    q, q_rope = random.normal(2, 2 * group, 80), random.normal(2, 2 * group, 16)
    got = latenta.paged_attention(
        q, k, v, table, lengths, q_rope=q_rope, rope_cache=rope, scale=0.2
    )
    for caches in (plain, (k, v, rope)):
        options = {"q_rope": q_rope, "rope_cache": caches[2], "scale": 0.2}
        assert_state_accurate(
            got, reference.paged_attention(q, *caches[:2], table, lengths, **options)
        )


def test_pages_before_the_window_may_be_gone():
    random = Random()
    q, (k, v, table, lengths) = random.normal(1, 4, 64), caches_of(random, [100], 16, 2, 64, 64)
    exact = reference.paged_attention(q, k, v, table, lengths, scale=0.2, window=30)
    table[:, :4] = -1
    assert_state_accurate(
        latenta.paged_attention(q, k, v, table, lengths, scale=0.2, window=30), exact
    )


def test_a_row_has_the_same_bits_alone():
    random = Random()
    q, (k, v, table, lengths) = random.normal(2, 4, 64), caches_of(random, [600, 9], 64, 2, 64, 64)
    options = {"scale": 0.2, "batch_invariant": True}
    together = latenta.paged_attention(q, k, v, table, lengths, **options)
    alone = latenta.paged_attention(q[:1], k, v, table[:1], lengths[:1], **options)
    assert_same_bits(alone, [x[:1] for x in together])


def test_it_reads_what_mrope_caches():
    random, places = Random(), torch.arange(5)
    q, k, v = (random.normal(5, heads, 64) for heads in (4, 2, 2))
    k_cache, v_cache = torch.zeros(2, 2, 4, 2, 64, dtype=q.dtype)
    cached = {"k_cache": k_cache, "v": v, "v_cache": v_cache, "slots": places}
    latenta.mrope(q, k, places, latenta.rope_table(5, 64), **cached)
    pages, own = (torch.tensor([[0, 1]]), torch.tensor([5])), offsets([5])
    got = latenta.paged_attention(q, k_cache, v_cache, *pages, cu_seqlens_q=own, scale=0.2)
    assert_state_accurate(got, reference.varlen_attention(q, k, v, own, own, scale=0.2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_cache": torch.zeros(2, 4, 1, 16)}, "v_cache must have shape"),
        ({"q": torch.zeros(1, 3, 16)}, "k_cache must have a number of heads that divides q's 3"),
        ({"q_rope": torch.zeros(1, 4, 8)}, "q_rope and rope_cache must come together"),
        ({"k_cache": torch.zeros(2, 2, 2, 4, 8)}, "k_cache must have shape"),
        (
            dict.fromkeys(("k_cache", "v_cache"), torch.zeros(2, 2, 1, 4, 16)),
            r"k_cache must end in dense axes \[strips, page_size, 8\]",
        ),
        (
            {"block_table": torch.tensor([[0, 2]])},
            r"block_table\[0, 1\] must be a page in \[0, 2\)",
        ),
        ({"seq_lens": torch.tensor([9])}, r"seq_lens\[0\] must be in \[0, 8\]"),
    ],
)
def test_refusals(checked_at_once, change, message):
    valid = {
        "q": torch.zeros(1, 4, 16),
        "block_table": torch.tensor([[0, 1]]),
        "seq_lens": torch.tensor([5]),
    }
    valid |= dict.fromkeys(("k_cache", "v_cache"), torch.zeros(2, 4, 2, 16))
    with pytest.raises(ValueError, match=f"^paged_attention: {message}"):
        latenta.paged_attention(**valid | change, scale=1)
