"""DeepGEMM's forms of queries and keys: pairs of codes and scales, and pages that hold both."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import require, require_dtype, require_one_device, shape_of
from latenta.cache.paged import LatentCache
from latenta.cache.parts import E2M1, E4M3, E8M0, BytePlace, RowPart
from latenta.ops.cache import read_cache

_GROUP = 32  # Channels that share an e8m0 scale
_PACKED_E2M1 = torch.int8, torch.uint8, E2M1


class Format(NamedTuple):
    """The queries' format, which the keys must share."""

    storage: torch.dtype
    width: int
    is_mx: bool

    @property
    def code_bytes(self) -> int:
        return self.width // 2 if self.storage == E2M1 else self.width

    @property
    def scale_bytes(self) -> tuple[int, ...]:
        """Of one key. DeepGEMM pads a row's e8m0 scales to a whole int32; others do not."""
        groups = self.width // _GROUP
        return (groups + -groups % 4, groups) if self.is_mx else (4,)

    def cache_of(self, pages: Tensor) -> LatentCache:
        """Views of bytes [pages, page_size, any], in which a page's codes precede its scales."""
        if not self.is_mx:
            return LatentCache.from_planar(pages)
        codes = BytePlace(0, self.code_bytes)
        scales = BytePlace(self.code_bytes, pages.shape[2] - self.code_bytes)
        part = RowPart(self.width, self.storage, codes, self.width // _GROUP, E8M0, scales)
        return LatentCache.from_parts(pages, [part])


def _pair(op: str, name: str, pair: Any) -> tuple[Any, Any]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(
            f"{op}: {name} must be a pair of codes and scales, got {type(pair).__name__}"
        )
    return pair[0], pair[1]


def queries_of(op: str, q: Any, axes: str) -> tuple[Tensor, Format]:
    """Returns the queries in bfloat16, which holds them exactly."""
    codes, scales = _pair(op, "q", q)
    stored = shape_of(op, "q", codes, axes)[-1]
    if scales is None:
        require_dtype(op, E4M3, q=codes)
        return codes.bfloat16(), Format(E4M3, stored, False)
    require_dtype(op, (E4M3, *_PACKED_E2M1), q=codes)
    form = Format(E4M3, stored, True) if codes.dtype == E4M3 else Format(E2M1, 2 * stored, True)
    if form.width % _GROUP or not form.width:
        raise ValueError(
            f"{op}: q must have a multiple of {_GROUP} channels with scales, got {form.width}"
        )
    return _widened(op, "q", codes, scales, form), form


def dense_keys(op: str, kv: Any, form: Format, queries: Tensor) -> LatentCache:
    """Returns a cache with one key on each page. Keys in an MX format are widened into a copy."""
    codes, scales = _pair(op, "kv", kv)
    count = shape_of(op, "kv[0]", codes, "S, D", None, form.code_bytes)[0]
    require_dtype(op, _PACKED_E2M1 if form.storage == E2M1 else E4M3, **{"kv[0]": codes})
    require_one_device(op, q=queries, **{"kv[0]": codes})
    if form.is_mx:
        rows = _widened(op, "kv", codes, scales, form)[:, None]
        return LatentCache(rows, rows[..., :0])
    require(op, Tensor, **{"kv[1]": scales})
    require_dtype(op, torch.float32, **{"kv[1]": scales})
    require_one_device(op, q=queries, **{"kv[1]": scales})
    if scales.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{op}: kv[1] must have a scale for each of the {count} keys, got shape "
            f"{list(scales.shape)}"
        )
    return LatentCache(codes[:, None], queries.new_empty(count, 1, 0), scales.reshape(-1, 1, 1))


def paged_keys(op: str, kv_cache: Tensor, form: Format) -> LatentCache:
    require(op, Tensor, kv_cache=kv_cache)
    sizes = [form.code_bytes + size for size in form.scale_bytes]
    is_known = kv_cache.shape[2:] in [(1, size) for size in sizes]
    if not is_known or kv_cache.dtype != torch.uint8 or kv_cache.shape[1] == 0:
        raise ValueError(
            f"{op}: kv_cache must be uint8 of shape [pages, page_size, 1, {sizes[0]}], "
            f"got {kv_cache.dtype} of shape {list(kv_cache.shape)}"
        )
    return form.cache_of(kv_cache[:, :, 0])


def _widened(op: str, name: str, codes: Tensor, scales: Any, form: Format) -> Tensor:
    rows, both = codes.shape[:-1], {f"{name}[0]": codes, f"{name}[1]": scales}
    require(op, Tensor, **both)
    require_one_device(op, **both)
    require_dtype(op, (torch.int32, torch.int16, torch.uint8, E8M0), **{f"{name}[1]": scales})
    count, size = math.prod(rows), math.prod(scales.shape[len(rows) :]) * scales.itemsize
    if scales.shape[: len(rows)] != rows or size not in form.scale_bytes:
        raise ValueError(
            f"{op}: {name}[1] must have {form.scale_bytes[0]} bytes of e8m0 scales for each of "
            f"{list(rows)} rows, got {scales.dtype} of shape {list(scales.shape)}"
        )
    if count == 0:
        return codes.new_empty(*rows, form.width, dtype=torch.bfloat16)
    parts = [x.contiguous().view(-1).view(torch.uint8).view(count, 1, -1) for x in (codes, scales)]
    cache = form.cache_of(torch.cat(parts, 2))
    values = read_cache(cache, torch.arange(count, device=codes.device)).latent
    return values.view(*rows, form.width)
