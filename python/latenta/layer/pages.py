"""A small page allocator, enough to drive `MLAAttention`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from itertools import islice
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from latenta._core.arguments import device_of, require, require_count, require_memory, require_size
from latenta.layer.batch import Batch
from latenta.layer.history import History

Step = TypeVar("Step")

BYTES_EACH = 40  # Of a number in a Python list


class OutOfPagesError(MemoryError):
    """The cache has too few free pages; nothing was changed."""


def check_new_tokens(op: str, new_tokens: Mapping[Any, int]) -> None:
    require(op, Mapping, new_tokens=new_tokens)
    require_size(op, 0, **{f"new_tokens[{key!r}]": n for key, n in new_tokens.items()})


class Pages(ABC, Generic[Step]):
    """The book-keeping of an allocator, whatever describes its steps."""

    def __init__(self, pages: int, page_size: int, *, device: torch.device | str = "cpu") -> None:
        op = "PageAllocator"
        require_size(op, 0, pages=pages)
        require_size(op, 1, page_size=page_size)
        require_memory(op, torch.device("cpu"), BYTES_EACH * pages, pages=pages)
        self.page_size = page_size
        self.device = device_of(op, device)
        self._free = list(reversed(range(pages)))
        self._pages: dict[Hashable, list[int]] = {}
        self._lengths: dict[Hashable, int] = {}
        self._history = History()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Versions up to 0.2.0 kept no history."""
        vars(self).update({"_history": History()} | state)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def length(self, sequence: Hashable) -> int:
        require("PageAllocator.length", Hashable, sequence=sequence)
        return self._lengths.get(sequence, 0)

    def pages_for(self, tokens: int) -> int:
        require_count("PageAllocator.pages_for", 0, tokens=tokens)
        return -(-tokens // self.page_size)

    def extend(self, new_tokens: Mapping[Any, int]) -> Step:
        """Reserves pages for each sequence's new tokens, and returns their batch, in that order."""
        op = "PageAllocator.extend"
        check_new_tokens(op, new_tokens)
        lengths = {key: self.length(key) + count for key, count in new_tokens.items()}
        missing = {
            key: self.pages_for(length) - self.pages_for(self.length(key))
            for key, length in lengths.items()
        }
        if (needed := sum(missing.values())) > self.free_pages:
            raise OutOfPagesError(
                f"{op}: new_tokens needs {needed} more pages, but only {self.free_pages} are free"
            )
        taken = reversed(self._free)
        pages = {key: [*self._pages.get(key, ()), *islice(taken, n)] for key, n in missing.items()}
        width = self.pages_for(max(lengths.values(), default=0))
        rows = [own + [-1] * (width - len(own)) for own in pages.values()]
        table = torch.tensor(rows, dtype=torch.int32, device=self.device)
        table = table.reshape(len(rows), width)
        batch = self._batch(table, list(lengths.values()), list(new_tokens.values()))

        # Only now, so that a failure to build the batch changes nothing.
        del self._free[len(self._free) - needed :]
        self._pages.update(pages)
        self._lengths.update(lengths)
        return batch

    @abstractmethod
    def _batch(self, table: Tensor, lengths: list[int], new: list[int]) -> Step: ...

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Forgets a sequence's tokens from `length` on, as after a rejected draft."""
        op = "PageAllocator.truncate"
        pages = self._pages_of(op, sequence)
        require_count(op, 0, length=length)
        if length > self.length(sequence):
            raise ValueError(f"{op}: length must be at most {self.length(sequence)}, got {length}")
        self._lengths[sequence] = length
        while len(pages) > self.pages_for(length):
            self._free.append(pages.pop())

    def free(self, sequence: Hashable) -> None:
        """Ends a sequence, and takes its pages back."""
        pages = self._pages_of("PageAllocator.free", sequence)
        del self._lengths[sequence], self._pages[sequence]
        self._history.forget(sequence)
        self._free.extend(reversed(pages))  # Last, so that no page ever has two owners

    def _pages_of(self, op: str, sequence: Hashable) -> list[int]:
        require(op, Hashable, sequence=sequence)
        if sequence not in self._pages:
            raise ValueError(f"{op}: sequence must be one that was extended, got {sequence!r}")
        return self._pages[sequence]


class PageAllocator(Pages[Batch]):
    """Lends the pages of a cache to sequences. One allocator serves the caches of all layers.

    A sequence is named by any hashable key, and starts when it is first extended. Batches are
    built on `device`.
    """

    def extend(self, new_tokens: Mapping[Any, int]) -> Batch:
        """Reserves pages for each sequence's new tokens, and returns their batch, in that order.

        A layer refuses a batch that follows a step which it began and did not finish, or which
        only other layers ran.
        """
        batch = super().extend(new_tokens)
        pairs = zip(new_tokens, batch.lengths, batch.new_tokens, strict=True)
        origin = self._history.add({key: range(end - new, end) for key, end, new in pairs})
        object.__setattr__(batch, "origin", origin)
        return batch

    def _batch(self, table: Tensor, lengths: list[int], new: list[int]) -> Batch:
        return Batch.build(table, lengths, self.page_size, new_tokens=new)
