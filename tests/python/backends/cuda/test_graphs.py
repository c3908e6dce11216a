"""A graph that is captured once stays right when lengths, block tables and padding change."""

import math

import pytest
import torch

import latenta
from gpus import EMULATED, emulator, needs_hardware, why_no_hardware
from latenta import Batch, LatentCache, MLAAttention, reference
from latenta.models.synthetic import LayerShape, Random
from support import NAN, assert_same_bits, assert_state_accurate, offsets

DEVICE = "cpu" if EMULATED else "cuda"


@pytest.fixture
def capture(request):
    """Captures a call, and returns what it returned and a function that replays it."""

    def emulated(call):
        emulator.stream = id(call)  # A new stream, whose error flag is made during the capture
        emulator.runtime.capturing = True
        results = call()
        emulator.runtime.capturing = False
        return results, emulator.replay

    def real(call):
        torch.ones(8, 8, device=DEVICE) @ torch.ones(8, 8, device=DEVICE)  # Starts cuBLAS
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = call()
        return results, graph.replay

    if EMULATED:
        request.getfixturevalue("gpu")
    elif reason := why_no_hardware():
        pytest.skip(reason)
    return emulated if EMULATED else real


def test_four_rows_replayed_with_three_of_them_padding(capture, dtype):
    ramp = torch.arange(16, device=DEVICE).to(dtype)[None, :, None].repeat(1, 1, 72)
    cache, q = LatentCache.from_packed(ramp, latent_dim=64), ramp.new_zeros(4, 2, 72)
    table, lengths = offsets([0] * 3).to(DEVICE)[:, None], torch.full((4,), 16, device=DEVICE)
    (out, lse), replay = capture(
        lambda: latenta.mla_decode(q[..., :64], q[..., 64:], cache, table, lengths, scale=1.0)
    )
    lengths.copy_(torch.tensor([4, 0, 0, 0]))
    q[1:], table[1:], out[:], lse[:] = NAN, -1, NAN, NAN
    replay()
    assert [row.unique().tolist() for row in out] == [[1.5], [0], [0], [0]]
    assert lse[:, 0].tolist() == pytest.approx([math.log(4), -math.inf, -math.inf, -math.inf])


@pytest.mark.parametrize("invariant", [False, True])
def test_decode_follows_new_lengths_pages_and_queries(capture, invariant, monkeypatch):
    monkeypatch.setenv("LATENTA_CHECK", "1")  # Which must not synchronise within a capture
    random = Random(device=DEVICE)
    cache, table = random.paged([1200] * 3, 16, 64, 8)
    lengths, cu = torch.ones(3, dtype=torch.int32, device=DEVICE), offsets([2, 2, 2]).to(DEVICE)
    inputs = (random.normal(6, 4, 64), random.normal(6, 4, 8), cache, table, lengths)
    options = {"scale": 0.3, "cu_seqlens_q": cu}
    state, replay = capture(
        lambda: latenta.mla_decode(*inputs, batch_invariant=invariant, **options)
    )
    for new_lengths, counts in [
        ([1200, 3, 0], [1, 5, 0]),
        ([7, 7, 7], [2, 2, 2]),
        ([0, 600, 1111], [3, 0, 3]),
    ]:
        lengths.copy_(torch.tensor(new_lengths))
        cu.copy_(offsets(counts))
        table.copy_(random.permutation(table.numel()).view_as(table))
        replay()
        assert_state_accurate(state, reference.mla_decode(*inputs, **options))

    table[1:, 0] = -1
    replay()
    with pytest.raises(ValueError, match="mla_decode: block_table"):
        latenta.check_indices()


def test_many_states_are_part_of_the_graph(capture):
    random = Random(torch.float32, device=DEVICE)
    outs, lses = random.normal(35, 2, 3, 40), random.normal(35, 2, 3)
    state, replay = capture(lambda: latenta.merge_states(outs, lses))
    lses.copy_(random.normal(35, 2, 3))
    replay()
    assert_state_accurate(state, reference.merge_states(outs, lses))


def test_a_decode_step_of_the_layer(capture, monkeypatch):
    random = Random(device=DEVICE)
    layer = MLAAttention(random.weights(LayerShape(48, 40, 3, 64, 8, 16, 16)))
    cache, table = random.paged([300, 300], 16, 64, 8)
    hidden, cos_sin = random.normal(2, 48), latenta.rope_table(300, 8, device=DEVICE)
    batch, later = Batch.build(table, [5, 9], 16), Batch.build(table.flip(0), [300, 41], 16)
    if EMULATED:  # A real graph keeps the memory of its intermediate results.
        new_empty = torch.Tensor.new_empty

        def kept(*args, **options):
            emulator.workspaces.append(new_empty(*args, **options))
            return emulator.workspaces[-1]

        monkeypatch.setattr(torch.Tensor, "new_empty", kept)
    out, replay = capture(lambda: layer(hidden, cos_sin, cache, batch))
    for name in ("positions", "slots", "seq_lens", "block_table"):
        getattr(batch, name).copy_(getattr(later, name).clone())
    replay()
    assert_same_bits([out], [layer(hidden, cos_sin, cache, later)])


def test_the_sparse_operators_follow_new_lengths(capture):
    random = Random(device=DEVICE)
    (cache, table), keys = random.paged([300], 16, 64, 8), random.normal(19, 16, 32)
    lengths, q = torch.tensor([5], device=DEVICE), random.normal(1, 4, 72).split(64, 2)
    scoring = random.normal(1, 16, 32), random.normal(1, 16), keys, table, lengths

    def step():
        scores = latenta.index_scores(*scoring)
        indices = latenta.topk_indices(scores, lengths, 40)
        return scores, indices, *latenta.sparse_mla(*q, cache, indices, scale=0.2)

    results, replay = capture(step)
    for length in (300, 7, 41):
        lengths.fill_(length)
        replay()
        assert_same_bits(results, step())


@needs_hardware
def test_a_decode_step_of_a_sparse_layer(capture):
    random = Random(device=DEVICE)
    layer = MLAAttention(
        random.sparse(random.weights(LayerShape(48, 40, 3, 64, 8, 16, 16)), 24, 16, 16)
    )
    (cache, table), keys = random.paged([300, 300], 16, 64, 8), random.normal(38, 16, 16)
    inputs = random.normal(2, 48), latenta.rope_table(300, 8, device=DEVICE), cache
    batch, later = Batch.build(table, [5, 9], 16), Batch.build(table.flip(0), [300, 11], 16)
    out, replay = capture(lambda: layer(*inputs, batch, keys))
    for name in ("positions", "slots", "seq_lens", "block_table"):
        getattr(batch, name).copy_(getattr(later, name).clone())
    replay()
    assert_same_bits([out], [layer(*inputs, later, keys)])
