"""A mask of queries by keys that is not built unless something other than latenta reads it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from latenta._core.internals import NO_TORCH_FUNCTION, map_tensors, tensor_without_values
from latenta.integrations.transformers.key_ranges import KeyRanges, ranges_of_rows, runs_of

_MOST_ENTRIES = 1 << 22  # A mask that must be evaluated is read in parts of this size.
_sdpa_mask: Callable[..., Any] = masking_utils.sdpa_mask  # A recipe never lets it return None.


class LazyMask(Tensor):
    """It stands for `sdpa_mask(**recipe)`. Any operator on it builds that, once."""

    recipe: dict[str, Any]
    built: Tensor | None = None
    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def of(recipe: dict[str, Any]) -> "LazyMask":
        shape = recipe["batch_size"], 1, recipe["q_length"], recipe["kv_length"]
        mask: LazyMask = tensor_without_values(LazyMask, shape, torch.bool, recipe["device"])
        # A static cache advances its offset in place, and a caller may change its padding.
        mask.recipe = {name: x.clone() if torch.is_tensor(x) else x for name, x in recipe.items()}
        return mask

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(cls, cls.values_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def values_of(self) -> Tensor:
        if self.built is None:
            self.built = _sdpa_mask(**self.recipe).contiguous()
        return self.built

    @cached_property
    def ranges(self) -> KeyRanges | None:
        """Is None if only a bias can express the mask."""
        batch, _, queries, keys = self.shape
        recipe, device = self.recipe, self.device
        window = _causal_window(recipe["mask_function"])
        if window is None:
            return ranges_of_rows(self._parts, batch, queries)
        offset = int(recipe["kv_offset"])
        ends = torch.arange(queries, device=device) + (int(recipe["q_offset"]) - offset + 1)
        starts, ends = (ends - window).clamp(0, keys), ends.clamp(0, keys)
        real = masking_utils.prepare_padding_mask(recipe["attention_mask"], keys, offset)
        real = ends.new_ones(1, keys, dtype=torch.bool) if real is None else real[:, offset:]
        real = real[:, :keys].bool().expand(batch, keys)
        before = pad(real.cumsum(1), (1, 0))  # The real keys before each column
        starts, ends = before[:, starts], before[:, ends]
        order, first = None, real.view(torch.uint8).argmax(1, keepdim=True)
        if (pad(real, (1, 1)).diff().sum(1) > 2).any():  # Padding lies among the real keys.
            order, first = (~real).argsort(dim=1, stable=True), first * 0
        sees_any = ends > starts
        return runs_of((starts + first) * sees_any, (ends + first) * sees_any, order)

    def _parts(self) -> Iterator[Tensor]:
        batch, _, queries, keys = self.shape
        rows = max(_MOST_ENTRIES // (batch * keys), 1)
        for first in range(0, queries, rows):
            own = {"q_offset": self.recipe["q_offset"] + first}
            own["q_length"] = min(rows, queries - first)
            yield _sdpa_mask(**self.recipe | own)[:, 0]


def _captured(function: Any, like: Any) -> Any:
    """Returns the one variable of a closure, if that has the same code as `like`."""
    is_like = getattr(function, "__code__", None) is like.__code__
    return function.__closure__[0].cell_contents if is_like else None


def _causal_window(function: Any) -> int | None:
    """Returns how many keys a query sees, if `function` is transformers' causal or sliding one."""
    if function is masking_utils.causal_mask_function:
        return 1 << 62
    parts = _captured(function, masking_utils.and_masks())
    if parts is None or parts[1:] != (masking_utils.causal_mask_function,):
        return None
    window = _captured(parts[0], masking_utils.sliding_window_overlay(1))
    return window if isinstance(window, int) else None
