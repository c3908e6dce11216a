"""The CPU chooses a scorer for the keys and an accumulator for the values, each on its own."""

import pytest
import torch

import latenta
from latenta import LatentCache, reference
from latenta.models.synthetic import Random

BF16 = torch.bfloat16
STORED = None, "fp8", "int8"


def cache_and_values(random, quant, nz):
    cache = LatentCache.allocate(10, 16, latent_dim=128, rope_dim=0, quant=quant, nz=nz)
    slots = torch.arange(160)
    latenta.write_cache(random.normal(160, 128), random.normal(160, 0), cache, slots)
    return cache, latenta.read_cache(cache, slots, out_dtype=torch.float32).latent


@pytest.mark.parametrize("values", STORED)
@pytest.mark.parametrize("keys", STORED)
def test_any_scorer_works_with_any_accumulator(set_threads, keys, values):
    random, length = Random(BF16), torch.tensor([139])
    # The bounds are those of float32, of bfloat16 probabilities, and of int8 ones.
    bounds = {"batch_invariant": 2e-5, "round_probabilities": 2**-7}
    if keys == "int8":
        bounds["integer_products"] = 0.05
    for nz in (False, True):
        (k, plain_k), (v, plain_v) = (cache_and_values(random, x, nz) for x in (keys, values))
        for heads in (3, 70):  # Few rows, and two bands of rows
            for q in (random.normal(1, heads, 128), random.normal(1, heads, 128).float() / 1.1):
                pages = torch.arange(10)[None], length
                plain = (x.view(10, 16, 1, 128) for x in (plain_k, plain_v))
                exact = reference.paged_attention(q.float(), *plain, *pages, scale=0.1).out
                for option, bound in bounds.items():
                    got = latenta.paged_attention(
                        q, k, v, *pages, scale=0.1, out_dtype=torch.float32, **{option: True}
                    ).out
                    assert ((got - exact).abs().amax(2) <= bound * exact.abs().amax(2)).all()
