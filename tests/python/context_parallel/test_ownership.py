import torch
from hypothesis import given
from hypothesis import strategies as st

from latenta.context_parallel import Shard, head_and_tail
from latenta.context_parallel.prefill import runs_of

ranks, interleaves, lengths = st.integers(1, 9), st.integers(1, 20), st.integers(0, 400)


@given(ranks, interleaves, lengths)
def test_shards_hold_what_dealing_the_tokens_out_gives_them(ranks, interleave, length):
    hands = [[] for _ in range(ranks)]
    for turn, first in enumerate(range(0, length, interleave)):
        hands[turn % ranks] += range(first, min(first + interleave, length))
    for rank, hand in enumerate(hands):
        shard = Shard(rank, ranks, interleave)
        assert shard.count(length) == len(hand) <= len(hands[0])
        assert [shard.position(i) for i in range(len(hand))] == hand
        assert [(shard.owner(p), shard.local(p)) for p in hand] == [
            (rank, i) for i in range(len(hand))
        ]


@given(ranks, interleaves, st.lists(st.integers(0, 2**40), max_size=8), st.data())
def test_tensors_get_the_same_answers_as_ints(ranks, interleave, values, data):
    shard = Shard(data.draw(st.integers(0, ranks - 1)), ranks, interleave)
    for ask in (shard.owner, shard.local, shard.position, shard.count):
        assert ask(torch.tensor(values, dtype=torch.int64)).tolist() == [ask(x) for x in values]


@given(ranks, lengths)
def test_heads_and_tails_cover_a_sequence_once_in_even_chunks(ranks, length):
    heads, tails = zip(*(head_and_tail(length, rank, ranks) for rank in range(ranks)), strict=True)
    chunks = [*heads, *reversed(tails)]
    assert [token for chunk in chunks for token in chunk] == list(range(length))
    assert max(map(len, chunks)) - min(map(len, chunks)) <= 1


@given(ranks, st.integers(0, 30))
def test_whole_chunks_give_each_rank_the_same_causal_work(ranks, size):
    pairs = [head_and_tail(2 * ranks * size, rank, ranks) for rank in range(ranks)]
    assert len({sum(head) + sum(tail) for head, tail in pairs}) == 1


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 30)), max_size=6), st.integers(1, 25))
def test_runs_take_each_key_once_and_are_full_but_for_the_last(sequences, size):
    keys = [range(start, start + count) for start, count in sequences]
    runs = list(runs_of(keys, size))
    taken = [(run.first + i, key) for run in runs for i, x in enumerate(run.keys) for key in x]
    assert taken == [(i, key) for i, x in enumerate(keys) for key in x]
    assert all(run.offsets[-1] == size for run in runs[:-1])
    assert all(0 < run.offsets[-1] <= size for run in runs)
