"""Makes a cache refuse a sequence whose earlier step it has missed.

After an error or Ctrl-C between two layers, the allocator counts tokens that only some caches hold.
A step that no layer has begun is not counted, as its caller may fill the caches in another way.
"""

import secrets
import threading
from collections import deque
from collections.abc import Hashable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta.cache.paged import LatentCache

# A cache's progress is kept on its tensor, so that it follows copies and pickles. It is a dict of
# plain numbers, which `torch.load` takes: its "allocator", the "last" batch that it has begun, the
# batches that it has "missed", and the tensor's "address" and the caller's "fills" after that.
_PROGRESS = "_latenta_progress"
# Caches that are views of one tensor share its version. So their storage has the version after the
# last step of any layer, and a count of the times that something else has raised it.
_FILLS = "_latenta_fills"
_REMEMBERED = 256  # Batches. A missed one matters only until its sequences have been freed.
_lock = threading.RLock()  # Threads may run other sequences on one cache at once.

Begun = deque[tuple[int, range]]  # The number and the new tokens of a sequence's last batches


class Origin(NamedTuple):
    """Where a batch stands among those of its allocator."""

    allocator: int
    number: int
    begun: deque[int]  # The allocator's last batches that some layer has begun
    sequences: tuple[tuple[range, Begun], ...]  # Each one's new tokens, and its share of those


class History:
    """An allocator's batches. The layers that run them add to the lists that they share with it."""

    def __init__(self) -> None:
        self.identity, self.batches = secrets.randbits(62), 0
        self._begun: deque[int] = deque(maxlen=_REMEMBERED)
        self._sequences: dict[Hashable, Begun] = {}

    def add(self, tokens: Mapping[Hashable, range]) -> Origin:
        """For a batch of these sequences, each with the places of its new tokens."""
        own = ((x, self._sequences.setdefault(key, deque(maxlen=32))) for key, x in tokens.items())
        self.batches += 1
        return Origin(self.identity, self.batches - 1, self._begun, tuple(own))

    def forget(self, sequence: Hashable) -> None:
        self._sequences.pop(sequence, None)


def start_progress(cache: LatentCache, allocator: int, last: int) -> dict[str, Any]:
    """The cache is taken to hold all steps up to batch `last`."""
    holder = _holder(cache)
    progress = {"allocator": allocator, "last": last, "missed": []} | _written(holder)
    setattr(holder, _PROGRESS, progress)
    return progress


def _holder(cache: LatentCache) -> Tensor:
    return cache.latent if cache._entries is None else cache._entries[0]


def _written(holder: Tensor, by_layer: bool = False) -> dict[str, int]:
    version, storage = 0 if holder.is_inference() else holder._version, holder.untyped_storage()
    before, fills = getattr(storage, _FILLS, (version, 0))
    fills += version != before and not by_layer
    setattr(storage, _FILLS, (version, fills))
    return {"address": holder.data_ptr(), "fills": fills}


def _is_blank(holder: Tensor) -> bool:
    return (
        not holder.is_meta
        and not (holder.view(torch.uint8) if holder.itemsize == 1 else holder).any()
    )


def is_replayed(cache: LatentCache) -> bool:
    """Whether the step goes into a graph, which then runs for other batches without this code."""
    if torch.compiler.is_compiling():
        return True
    return cache.latent.is_cuda and torch.cuda.is_current_stream_capturing()


def is_tracked(cache: object) -> bool:
    """Whether a step on `cache` has a `Progress`. One of another type is refused later."""
    return isinstance(cache, LatentCache) and not is_replayed(cache)


class Progress:
    """One cache's progress. As a context, it encloses a layer's step on the batch of `origin`."""

    def __init__(
        self, op: str, cache: LatentCache, origin: Origin, *, any_order: bool = False
    ) -> None:
        """`any_order` is for a cache in which a step overwrites nothing but its own tokens."""
        self._op, self._origin, self._holder = op, origin, _holder(cache)
        self._any_order = any_order
        with _lock:
            known, now = getattr(self._holder, _PROGRESS, {}), _written(self._holder)
            if not known and origin.begun and _is_blank(self._holder):
                known = start_progress(cache, origin.allocator, -1)
            elif known.get("allocator") != origin.allocator:  # The caller answers for it.
                known = start_progress(cache, origin.allocator, origin.number - 1)
            elif known["address"] == now["address"] and known["fills"] != now["fills"]:
                # So it does for what it has written, which may be another thread's later step.
                last = max(origin.number - 1, known["last"] if any_order else -1)
                known.update(now, last=last, missed=[])
        self._known: dict[str, Any] = known

    @property
    def is_ahead(self) -> bool:
        """Whether the cache has begun a later batch."""
        return bool(self._known["last"] > self._origin.number)

    def go_back(self) -> None:
        """For a step that undoes its own earlier run, and all later ones."""
        self._known["last"] = min(self._known["last"], self._origin.number - 1)

    def begin(self) -> None:
        """A batch that is new to the cache counts as missed from now on, until its step ends."""
        (_, number, begun, sequences), known = self._origin, self._known
        with _lock:
            if not begun or number > begun[-1]:
                begun.append(number)
                for tokens, own in sequences:
                    own.append((number, tokens))
            if number > (last := known["last"]):
                skipped = [x for x in takewhile(last.__lt__, reversed(begun)) if x < number]
                again = [] if number in known["missed"] else [number]
                known["missed"] = [*known["missed"], *skipped, *again][-_REMEMBERED:]
                known["last"] = number

    def __enter__(self) -> None:
        self.begin()
        (_, number, _, sequences), missed = self._origin, self._known["missed"]
        for tokens, own in sequences if len(missed) > (number in missed) else ():
            if not self._holds(tokens.start, own):
                raise ValueError(
                    f"{self._op}: the cache must hold the {tokens.start} earlier tokens of a "
                    "sequence in batch, but this layer did not finish their step; truncate the "
                    "sequence to before that step, or free it"
                )

    def _holds(self, length: int, begun: Begun) -> bool:
        missed = self._known["missed"]
        earlier = [(n, x) for n, x in begun if n < self._origin.number and x.start < length]
        if not earlier or earlier[-1][0] not in missed:
            return True
        # A draft model has cached the same tokens in batches of its own, since truncated.
        return self._any_order and any(n not in missed and x.stop >= length for n, x in earlier)

    def __exit__(self, kind: type | None, *_: object) -> None:
        known = self._known
        with _lock:
            known.update(_written(self._holder, by_layer=True))
            if kind is None:
                known["missed"] = [x for x in known["missed"] if x != self._origin.number]
