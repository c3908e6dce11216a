"""A small allocator, enough to drive `CompressedAttention`."""

import secrets
from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import device_of, require, require_count, require_memory, require_size
from latenta.layer.compressed.step import CompressedBatch, Geometry
from latenta.layer.pages import BYTES_EACH, OutOfPagesError, Pages, check_new_tokens

_WINDOW_PAGE = 64


class _EntryPages(Pages[Tensor]):
    def _batch(self, table: Tensor, lengths: list[int], new: list[int]) -> Tensor:
        return table


class _Recent(NamedTuple):
    """What a sequence keeps of its last tokens."""

    state: int
    pages: dict[int, int]  # Of the window, by their number in the sequence
    longest: int  # That it has ever been


class CompressedAllocator:
    """Lends pages to sequences, for the caches of all layers.

    A window's pages come back as it slides.

    Args:
        pages: For entries. Each holds those of `page_size` tokens, which every rate must divide.
        sequences: The most that are alive at once.
        step_tokens: The most new tokens in one step.
        window: That of the layers.
        draft: How many of a sequence's tokens `truncate` can take back.
    """

    def __init__(
        self,
        pages: int,
        page_size: int = 256,
        *,
        sequences: int = 1,
        step_tokens: int = 2048,
        window: int = 128,
        draft: int = 16,
        device: torch.device | str = "cpu",
    ) -> None:
        op = "CompressedAllocator"
        require_size(op, 0, pages=pages, draft=draft)
        require_size(op, 1, page_size=page_size, sequences=sequences)
        require_size(op, 1, step_tokens=step_tokens, window=window)
        listed = {"pages": pages, "sequences": sequences}
        require_memory(op, torch.device("cpu"), BYTES_EACH * (pages + sequences), **listed)
        size = min(_WINDOW_PAGE, window)
        self.geometry = Geometry(page_size, size, window, draft)
        self.pages, self.sequences, self.device = pages, sequences, device_of(op, device)
        self.window_pages = step_tokens // size + 1 + sequences * ((window + draft) // size + 3)
        self._entries = _EntryPages(pages, page_size, device=device)
        self._recent: dict[Hashable, _Recent] = {}

    @property
    def free_pages(self) -> int:
        return self._entries.free_pages

    def length(self, sequence: Hashable) -> int:
        return self._entries.length(sequence)

    def extend(self, new_tokens: Mapping[Any, int]) -> CompressedBatch:
        """Reserves pages for each sequence's new tokens, and returns their batch, in that order.

        Each layer runs the batches in order, and may run its last one again. It refuses an older
        one, and one that follows a step which it did not finish.
        """
        op, (_, size, _, draft) = "CompressedAllocator.extend", self.geometry
        check_new_tokens(op, new_tokens)
        recent = {key: self._slid(key, own) for key, own in self._recent.items()}
        used = {page for own in recent.values() for page in own.pages.values()}
        pages = (page for page in range(self.window_pages) if page not in used)
        states = iter(sorted(set(range(self.sequences)) - {own.state for own in recent.values()}))
        lengths = [self.length(key) + count for key, count in new_tokens.items()]
        for key, length in zip(new_tokens, lengths, strict=True):
            own = recent.get(key) or _Recent(next(states, -1), {}, 0)
            numbers = range(self.length(key) // size, -(-length // size))
            numbers = numbers[: self.window_pages + 2]  # So many are already too many.
            own.pages.update({x: next(pages, -1) for x in numbers if x not in own.pages})
            if own.state < 0 or -1 in own.pages.values():
                limit = "sequences" if own.state < 0 else "step_tokens"
                raise OutOfPagesError(
                    f"{op}: new_tokens is more than the allocator's {limit} allows"
                )
            recent[key] = own._replace(longest=max(own.longest, length))

        rows = [recent[key] for key in new_tokens]
        columns = max([len(own.pages) + 1 for own in rows], default=1)
        table = [[-1] * columns for _ in rows]
        for row, own in zip(table, rows, strict=True):
            for number, page in own.pages.items():
                row[number % columns] = page

        def tensor(numbers: list[Any]) -> Tensor:
            return torch.tensor(numbers, dtype=torch.int64, device=self.device)

        ends = zip(new_tokens, lengths, strict=True)
        origin = self._entries._history.add(
            {key: range(self.length(key), end) for key, end in ends}
        )
        mark = secrets.randbits(62), origin.number  # A copy of the allocator repeats the numbers.
        long = [(b, *mark) for b, count in enumerate(new_tokens.values()) if count > draft]
        described: dict[str, Any] = {
            "seq_lens": tensor(lengths),
            "cu_seqlens_q": tensor([0, *accumulate(new_tokens.values())]),
            "window_table": tensor(table).view(len(rows), columns),
            "state_table": tensor([own.state for own in rows])[:, None],
            "long_steps": tensor(long) if long else None,
        }
        # Only now, so that a failure to build the batch changes nothing.
        entry_table, self._recent = self._entries.extend(new_tokens), recent
        return CompressedBatch(
            longest=max(lengths, default=0),
            entry_table=entry_table,
            geometry=self.geometry,
            origin=origin,
            **described,
        )

    def _slid(self, sequence: Hashable, own: _Recent) -> _Recent:
        _, size, window, draft = self.geometry
        first, end = own.longest - draft - window + 1, self.length(sequence)
        kept = {
            x: page for x, page in own.pages.items() if first < (x + 1) * size and x * size < end
        }
        return own._replace(pages=kept)

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Forgets a sequence's tokens from `length` on, as after a rejected draft."""
        op = "CompressedAllocator.truncate"
        own = self._recent_of(op, sequence)
        require_count(op, 0, length=length)
        least = own.longest - self.geometry.draft
        if length > self.length(sequence) or 0 < length < least:
            raise ValueError(
                f"{op}: length must be 0, or in [{max(least, 0)}, {self.length(sequence)}] with "
                f"draft={self.geometry.draft}, got {length}"
            )
        self._entries.truncate(sequence, length)
        if length == 0:
            self._recent[sequence] = _Recent(own.state, {}, 0)

    def free(self, sequence: Hashable) -> None:
        """Ends a sequence, and takes its pages back."""
        self._recent_of("CompressedAllocator.free", sequence)
        self._entries.free(sequence)
        del self._recent[sequence]

    def _recent_of(self, op: str, sequence: Hashable) -> _Recent:
        require(op, Hashable, sequence=sequence)
        if sequence not in self._recent:
            raise ValueError(f"{op}: sequence must be one that was extended, got {sequence!r}")
        return self._recent[sequence]
