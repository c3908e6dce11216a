import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from latenta import Batch, OutOfPagesError, PageAllocator


def test_a_batch_says_where_its_tokens_go():
    pages = PageAllocator(4, 4)
    pages.extend({"a": 3})
    batch = pages.extend({"b": 2, "a": 2})
    assert batch.positions.tolist() == [0, 1, 3, 4]
    assert batch.slots.tolist() == [4, 5, 3, 8]
    assert batch.seq_lens.tolist() == [2, 5]
    assert batch.cu_seqlens_q.tolist() == [0, 2, 4]
    assert pages.free_pages == 1


def test_running_out_changes_nothing():
    pages = PageAllocator(3, 4)
    pages.extend({"a": 4})
    with pytest.raises(OutOfPagesError, match="needs 3 more pages, but only 2 are free"):
        pages.extend({"a": 1, "b": 5})
    assert (pages.free_pages, pages.length("a"), pages.length("b")) == (2, 4, 0)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["extend", "extend", "truncate", "free"]),
            st.integers(0, 3),
            st.integers(0, 9),
        )
    )
)
def test_no_page_is_lost_or_lent_twice(actions):
    pages, live = PageAllocator(200, 3), set()
    for action, sequence, count in actions:
        if action == "extend":
            pages.extend({sequence: count})
            live.add(sequence)
        elif sequence in live and action == "truncate":
            pages.truncate(sequence, min(count, pages.length(sequence)))
        elif sequence in live:
            pages.free(sequence)
            live.remove(sequence)
    table = pages.extend(dict.fromkeys(live, 0)).block_table
    lent = table[table >= 0].tolist()
    assert len(set(lent)) == len(lent) == 200 - pages.free_pages
    assert len(lent) == sum(pages.pages_for(pages.length(each)) for each in live)


def test_bad_requests_name_their_argument():
    pages = PageAllocator(3, 4)
    pages.extend({"a": 2})
    with pytest.raises(ValueError, match=r"new_tokens\['a'\] must be at least 0, got -1"):
        pages.extend({"a": -1})
    with pytest.raises(ValueError, match="length must be at most 2, got 3"):
        pages.truncate("a", 3)
    with pytest.raises(ValueError, match="sequence must be one that was extended, got 'b'"):
        pages.free("b")


@pytest.mark.parametrize(
    ("pattern", "table", "lengths", "options"),
    [
        ("block_table must have shape .B=1, at least 3 pages", [[0, 1]], [9], {}),
        ("block_table must have a page for every token", [[-1, 1]], [6], {}),
        (r"new_tokens\[0\] must be at most", [[0]], [2], {"new_tokens": [3]}),
        ("new_tokens must have 1 entries", [[0]], [2], {"new_tokens": [1, 1]}),
        (r"seq_lens\[0\] must be at least 0", [[0]], [-2], {}),
        ("positions must have shape", [[0]], [2], {"positions": torch.arange(2)}),
    ],
)
def test_a_bad_batch_is_refused(pattern, table, lengths, options):
    with pytest.raises(ValueError, match=pattern):
        Batch.build(torch.tensor(table), lengths, 4, **options)


def test_a_failure_to_build_the_batch_changes_nothing(monkeypatch):
    def fail(*args, **kwargs):
        raise MemoryError

    pages, untouched = PageAllocator(8, 4), PageAllocator(8, 4)
    for each in (pages, untouched):
        each.extend({"a": 5})
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "build", fail)
        with pytest.raises(MemoryError):
            pages.extend({"a": 9, "b": 3})
    assert vars(pages).pop("_history").batches == vars(untouched).pop("_history").batches
    assert vars(pages) == vars(untouched)
