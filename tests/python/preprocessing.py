"""Runs mla_preprocess and its reference, and compares all that they write."""

import torch

import latenta
from latenta import LatentCache, reference
from latenta.reference.accuracy import row_errors


def run(op, hidden, weights, cos_sin, positions, slots, cache_dtype=None, **options):
    """The queries, then the cache."""
    widths = {"latent_dim": weights.latent_dim, "rope_dim": weights.rope_dim}
    cache = LatentCache.allocate(
        len(hidden) // 7 + 1, 7, dtype=cache_dtype or hidden.dtype, **widths
    )
    queries = op(hidden, weights, cos_sin, positions, cache, slots, **options)
    return [*(x for x in queries if x is not None), cache.latent, cache.rope]


def assert_as_accurate_as_unfused(*inputs, **options):
    """Within the usual bound, or twice the error of PyTorch's steps in the same dtype."""
    dtype = inputs[0].dtype
    got = run(latenta.mla_preprocess, *inputs, **options)
    exact = run(reference.mla_preprocess, *inputs, torch.float32, **options)
    unfused = run(reference.mla_preprocess, *inputs, dtype=dtype, **options)
    assert {x.dtype for x in got} == {dtype}
    assert_no_worse(got, unfused, exact, inputs[1])


def assert_no_worse(got, unfused, exact, weights):
    for i, (ours, theirs, truth) in enumerate(zip(got, unfused, exact, strict=True)):
        assert ours.shape == truth.shape
        if truth.numel() == 0:
            continue
        # A narrow row may cancel to nothing, so it is judged by the size of its terms, about 1.
        magnitude = truth.abs().clamp(min=2) if truth.shape[-1] < 32 else None
        # So may a wide one that is absorbed from a narrow one; its terms are smaller.
        if magnitude is None and i == 0 and weights.nope_dim < 32:
            magnitude = truth.abs().clamp(min=0.5)
        allowed = max(1, 2 * row_errors(theirs, truth, magnitude=magnitude).max())
        assert row_errors(ours, truth, magnitude=magnitude).max() <= allowed < 20
