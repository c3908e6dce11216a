"""Inputs with hostile layouts, and comparisons that say where they failed."""

import math
from itertools import accumulate

import torch
from hypothesis import strategies as st

import latenta
from latenta import LatentCache
from latenta.models.synthetic import Random
from latenta.reference.accuracy import lse_errors, row_errors
from latenta.weights.quantization import narrow, quantize

NAN, INF = math.nan, math.inf

dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
index_dtypes = st.sampled_from([torch.int32, torch.int64])
seeds = st.integers(0, 2**16)


def sizes(largest, *special):
    """Small sizes, and sizes at the edges of vectors and tiles."""
    return st.one_of(st.integers(0, largest), st.sampled_from(special))


def chunks(largest, *special):
    """Widths that tensor cores take."""
    return sizes(largest // 8, *(width // 8 for width in special)).map(lambda count: 8 * count)


def offsets(counts, dtype=torch.int32):
    return torch.tensor([0, *accumulate(counts)], dtype=dtype)


def scattered(tensor, random, alignment=1):
    """The same values in a view with shuffled outer axes, odd alignment and poison between rows."""
    order = [
        *torch.randperm(tensor.dim() - 1, generator=random.generator).tolist(),
        tensor.dim() - 1,
    ]
    margins = torch.randint(0, 3, (tensor.dim(),), generator=random.generator).tolist()
    margins[-1] *= alignment
    shape = [tensor.shape[axis] + 2 * margins[axis] for axis in order]
    poison = NAN if tensor.is_floating_point() else min(2**30, torch.iinfo(tensor.dtype).max)
    view = torch.full(shape, poison, dtype=tensor.dtype)
    view = view.permute([order.index(axis) for axis in range(tensor.dim())])
    for axis, margin in enumerate(margins):
        view = view.narrow(axis, margin, tensor.shape[axis])
    return view.copy_(tensor)


def every_other(tensor):
    return torch.stack([tensor, torch.full_like(tensor, -77)], dim=-1)[..., 0]


def assert_surroundings_intact(view):
    """Everything around a `scattered` view is still NaN."""
    whole = torch.empty(0, dtype=view.dtype).set_(view.untyped_storage()).clone()
    whole.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(NAN)
    assert whole.isnan().all()


def paged(sequences, page_size, latent_dim, random=None):
    """Stores [length, C + R] rows on shuffled pages, with poison wherever nothing is stored."""
    random = random or Random()
    counts = [-(-len(rows) // page_size) for rows in sequences]
    order = torch.randperm(sum(counts) + 1, generator=random.generator)
    packed = sequences[0].new_full((len(order), page_size, sequences[0].shape[1]), NAN)
    table = torch.full((len(counts), max(counts) + 1), 2**30)
    for b, (rows, pages) in enumerate(zip(sequences, order[1:].split(counts), strict=True)):
        table[b, : len(pages)] = pages
        j = torch.arange(len(rows))
        packed[pages[j // page_size], j % page_size] = rows
    lengths = torch.tensor([len(rows) for rows in sequences])
    return LatentCache.from_packed(packed, latent_dim=latent_dim), table, lengths


def quantised_like(plain, quant, groups, layout, random):
    """The same pages in 8 bits. Poisoned rows get NaN as their scale."""
    shape, widths = (
        plain.latent.shape[:2],
        {"latent_dim": plain.latent_dim, "rope_dim": plain.rope_dim},
    )
    cache = LatentCache.allocate(*shape, dtype=plain.dtype, quant=quant, groups=groups, **widths)
    values = plain.latent.float().view(*shape, groups, plain.latent_dim // groups)
    codes, scale = quantize(values, cache.latent.dtype, (3,))
    if layout == "static":
        scale = torch.linspace(0.03, 0.05, groups)
        codes = narrow(values / scale[:, None], codes.dtype).flatten(2)
        return LatentCache(codes, plain.rope, scale, static_scale=True)
    parts = codes.flatten(2), plain.rope, scale[..., 0]
    if layout == "apart":
        return LatentCache(*(scattered(x, random, 16) for x in parts[:2]), every_other(parts[2]))
    for target, source in zip((cache.latent, cache.rope, cache.scale), parts, strict=True):
        target.copy_(source)
    return cache


def in_strips(pages):
    """[pages, P, ..., width] as [pages, ..., strips, P, 32 bytes], by the layout's own formula."""
    count, rows, *heads, width = pages.shape
    run = 32 // pages.itemsize
    row, channel = torch.arange(rows)[:, None], torch.arange(width)
    places = (channel // run * rows * run + row * run + channel % run).flatten()
    values = (
        pages.movedim(1, -2)
        .flatten(-2)
        .view({1: torch.int8, 2: torch.int16, 4: torch.int32}[pages.itemsize])
    )
    stored = torch.empty_like(values, memory_format=torch.contiguous_format)
    stored[..., places] = values
    return stored.view(pages.dtype).view(count, *heads, width // run, rows, run)


def as_nz(cache):
    """The same rows in the NZ layout, with gaps between the pages."""

    def pages_of(x):
        room = x.new_zeros(len(x), 2, *x.shape[1:])
        return room[:, 1].copy_(in_strips(x).view(x.shape))

    scale = None if cache.scale is None else cache.scale.clone()
    parts = pages_of(cache.latent), pages_of(cache.rope), scale
    return LatentCache(*parts, static_scale=cache.static_scale, nz=True)


def _assert_within(shares, got, exact, what):
    if shares.numel() and not shares.max() <= 1:
        at = tuple(int(i) for i in torch.unravel_index(shares.argmax(), shares.shape))
        raise AssertionError(
            f"{what}{list(at)} is {float(got[at])}, not {float(exact[at])}: "
            f"{float(shares[at]):.3g} times the allowed error; "
            f"{int((shares > 1).sum())} of {shares.numel()} elements are wrong"
        )


def assert_accurate(got, exact, magnitude=None):
    """`magnitude` is the same sum over absolute values; it judges rows narrower than 32."""
    assert got.shape == exact.shape
    _assert_within(
        row_errors(got, exact, magnitude=magnitude if got.shape[-1] < 32 else None),
        got,
        exact,
        "out",
    )


def assert_state_accurate(got, exact, magnitude=None):
    assert_accurate(got.out, exact.out, magnitude)
    assert got.lse.dtype == torch.float32
    assert got.lse.shape == exact.lse.shape
    _assert_within(lse_errors(got.lse, exact.lse), got.lse, exact.lse, "lse")


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
        differing = (a.view(bits) != b.view(bits)).nonzero().tolist()
        assert not differing, f"{len(differing)} elements differ, the first at {differing[0]}"


def through_decode(q, keys, counts=None, *, page_size=16, latent_dim=None, **options):
    """Attention of q [T, H, D] over each sequence's keys [length, D], whose front is the value."""
    latent_dim = q.shape[2] if latent_dim is None else latent_dim
    cu_seqlens_q = None if counts is None else offsets(counts)
    parts = q[..., :latent_dim], q[..., latent_dim:]
    stored = paged(keys, page_size, latent_dim)
    return latenta.mla_decode(*parts, *stored, cu_seqlens_q=cu_seqlens_q, **options)


def through_varlen(
    q, keys, counts=None, *, latent_dim=None, op=latenta.varlen_attention, **options
):
    """The same attention, by the other operator."""
    k = torch.cat(keys)[:, None]
    cu_seqlens = offsets(counts or [1] * len(keys)), offsets([len(rows) for rows in keys])
    return op(q, k, k[..., :latent_dim], *cu_seqlens, **options)


def exactly(q, keys, counts=None, **options):
    """The same attention in float64."""
    return through_varlen(q, keys, counts, op=latenta.reference.varlen_attention, **options)
