"""DeepSeek-V4's compressor."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpus
import latenta
from latenta import HeadNorm, reference
from latenta.models.synthetic import Random
from support import NAN, assert_accurate, assert_same_bits, dtypes, offsets, scattered, seeds


class Sequences:
    """Whole sequences, fed in steps. State and cache start as NaN."""

    def __init__(self, lengths, rate, overlap, width, rope, dtype, seed=0, spare=0):
        self.random = random = Random(dtype, seed)
        both, carried = width * (1 + overlap), rate * (1 + overlap) - 1
        self.values = [random.normal(n, both) for n in lengths]
        self.gates = [random.normal(n, both, std=4) for n in lengths] if carried else None
        self.cos_sin = latenta.rope_table(max(lengths) + 1, rope)
        self.cache, self.table = random.paged([n // rate for n in lengths], 3, width, 0)
        self.cache.latent.fill_(NAN)
        self.options = {"rate": rate, "overlap": overlap, "norm": random.head_norm(width)}
        self.carried, self.done = {}, [0] * len(lengths)
        if carried:
            self.options["position_bias"] = random.normal(rate, both).float()
            columns = math.ceil((carried + spare) / 2)
            pages = random.permutation(len(lengths) * columns).view(-1, columns)
            state = torch.full((pages.numel(), 2, 2 * both), NAN, dtype=dtype)
            self.carried = {"state": state, "state_table": pages}

    def step(self, counts, **changed):
        def packed(parts):
            own = [x[at : at + n] for x, at, n in zip(parts, self.done, counts, strict=True)]
            return scattered(torch.cat(own), self.random)

        ends = [at + n for at, n in zip(self.done, counts, strict=True)]
        arguments = {
            "values": packed(self.values),
            "gates": self.gates and packed(self.gates),
            "cos_sin": self.cos_sin,
            "cache": self.cache,
            "block_table": self.table,
            "seq_lens": torch.tensor(ends),
            "cu_seqlens_q": offsets(counts),
        }
        latenta.compress(**arguments | self.options | self.carried | changed)
        self.done = ends

    def assert_cached(self):
        for b, values in enumerate(self.values):
            exact = reference.compress(
                values, self.gates and self.gates[b], self.cos_sin, **self.options
            )
            assert_accurate(self.cache.latent[self.table[b]].flatten(0, 1)[: len(exact)], exact)


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    rate=st.sampled_from([1, 2, 4, 7]),
    overlap=st.booleans(),
    widths=st.sampled_from([(32, 0), (40, 6), (64, 64), (300, 64)]),
    step=st.integers(1, 45),
    dtype=dtypes,
    seed=seeds,
)
def test_entries_do_not_depend_on_where_steps_end(
    backend, lengths, rate, overlap, widths, step, dtype, seed
):
    sequences = Sequences(lengths, rate, overlap, *widths, dtype, seed)
    while sequences.done != lengths:
        sequences.step([min(step + b, n - sequences.done[b]) for b, n in enumerate(lengths)])
    sequences.assert_cached()


@pytest.mark.parametrize("back", [1, 3, 5])
def test_spare_rows_of_state_let_tokens_be_taken_back(backend, back):
    sequences = Sequences([30], 4, True, 32, 8, torch.float32, spare=5)
    sequences.step([15])
    sequences.step([back], values=torch.ones(back, 64))
    sequences.done = [15]
    sequences.step([15])
    sequences.assert_cached()


def test_float32_rows_are_rounded_like_a_16_bit_state(backend):
    narrow, wide = (Sequences([30], 4, True, 32, 8, torch.bfloat16) for _ in range(2))
    # These round back to the same bfloat16 values.
    wide.values, wide.gates = ([x[0].float() * (1 + 2**-10)] for x in (wide.values, wide.gates))
    narrow.step([30])
    for count in (7, 14, 9):
        wide.step([count])
    assert_same_bits([wide.cache.latent], [narrow.cache.latent])


def test_the_softmax_is_for_each_channel_and_takes_huge_gates(backend):
    cache = latenta.LatentCache.allocate(1, 1, latent_dim=2, rope_dim=0, dtype=torch.float32)
    values, gates = torch.tensor([[3.0, 9], [9, 4]]), torch.tensor([[1e30, -1e30], [0, 0]])
    step = cache, torch.tensor([[0]]), torch.tensor([2]), offsets([2])
    carried = {"state": torch.zeros(1, 1, 4), "state_table": torch.tensor([[0]])}
    unturned = torch.full((2, 2), NAN)
    options = {"rate": 2, "norm": HeadNorm(eps=0), "unturned": unturned, **carried}
    latenta.compress(values, gates, torch.tensor([[0.0, 1]]), *step, **options)
    entry = torch.tensor([3, 4]) / math.sqrt(12.5)
    torch.testing.assert_close(unturned[1], entry)
    torch.testing.assert_close(cache.latent[0, 0], torch.stack([-entry[1], entry[0]]))
    assert carried["state"].flatten().tolist() == [9, 4, 0, 0]


BAD_INDICES = [
    ("block_table", {"block_table": torch.tensor([[-1]])}),
    ("state_table", {"state_table": torch.tensor([[99, 99, 99, 99]])}),
    ("seq_lens", {"seq_lens": torch.tensor([3])}),
    ("cos_sin", {"cos_sin": torch.zeros(4, 8)}),
]


@pytest.mark.parametrize(
    ("text", "changed"),
    [
        *BAD_INDICES,
        ("gates must be given", {"gates": None}),
        ("state must be given", {"state": None}),
        ("at least 7 rows of state", {"state_table": torch.tensor([[0, 1, 2]])}),
        ("position_bias must have shape", {"position_bias": torch.zeros(3, 64)}),
        ("rate must be", {"rate": 0}),
        ("norm must be a HeadNorm", {"norm": 1e-6}),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(checked_at_once, text, changed):
    sequences = Sequences([12], 4, True, 32, 8, torch.float32)
    sequences.step([6])
    written = sequences.cache.latent, sequences.carried["state"]
    before = [x.clone() for x in written]
    with pytest.raises((ValueError, TypeError), match=f"compress: .*{text}"):
        sequences.step([6], **changed)
    assert_same_bits(written, before)


@pytest.mark.parametrize("changed", [changed for _, changed in BAD_INDICES])
def test_a_gpu_reports_a_bad_index_and_stays_in_bounds(gpu, changed):
    if gpus.PYTORCH or gpus.TRITON:
        pytest.skip("CPU tensors are checked on the host")
    sequences = Sequences([12], 4, True, 32, 8, torch.float32)
    sequences.step([6])
    sequences.step([6], **changed)
    with pytest.raises(ValueError, match=r"compress|write_cache|mrope"):
        latenta.check_indices()
