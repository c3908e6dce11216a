"""Runs the MLA layer's operators as calls of other operators, on back ends that have no C++."""

from typing import Any

from torch import Tensor

from latenta._core.types import LayerQueries, Projected
from latenta.layer.attend import Attend
from latenta.layer.batch import Batch
from latenta.layer.heads import Heads
from latenta.layer.indexer import Keys
from latenta.layer.options import Options
from latenta.layer.prepare import prepare, rotate_and_cache
from latenta.layer.routing import Path, Route, Widths, routes_for
from latenta.ops.project import project
from latenta.weights.fp8_heads import Fp8Heads

Members = dict[str, Any]


class _Call:
    """Rebuilds the objects that `layer/stages.py` took its members from."""

    def __init__(
        self,
        layer: Members,
        step: Members,
        lengths: list[int] | None = None,
        new_tokens: list[int] | None = None,
        fp8_heads: Members | None = None,
    ) -> None:
        self.weights, cache, seq_lens = layer["weights"], layer["cache"], step["seq_lens"]
        self.cos_sin, self.options = step["cos_sin"], Options(**layer["options"])
        if fp8_heads is not None:
            pairs = ((fp8_heads[x], fp8_heads[f"{x}_scale"]) for x in ("w_uk", "w_uv"))
            self.options = self.options._replace(fp8_heads=Fp8Heads(*pairs))
        self.batch = batch = Batch(
            **{x: step[x] for x in ("slots", "positions", "query_scale", "block_table", "causal")},
            seq_lens=seq_lens,
            cu_seqlens_q=step["cu_seqlens_q"],
            page_size=cache.page_size,
            new_tokens=tuple(new_tokens or ()),
            lengths=tuple(seq_lens.tolist() if seq_lens.is_cpu else lengths or ()),
            decode_only=lengths is None,
            pages_needed=0,
            selections={self.weights.top_k or 0: step.get("selection")},
        )
        keys = None
        if "key_cache" in layer:
            places = step["key_block_table"], step["key_slots"]
            keys = Keys(layer["key_cache"], *places, layer["key_state"], step["state_table"])
        self.step = cache, batch, keys

    def routes(self) -> list[Route]:
        own = self.weights
        return routes_for(
            self.batch, Widths(own.latent_dim, own.nope_dim, own.value_dim, own.top_k)
        )

    def prepare(self, hidden: Tensor, absorb: bool, chooses: bool) -> LayerQueries:
        return prepare(self.weights, hidden, self.cos_sin, *self.step, absorb, chooses)

    def attend(self, queries: LayerQueries, routes: list[Route]) -> Tensor:
        return Attend(Heads(self.weights, self.options, queries), *self.step).run(routes)


def copy_results(targets: tuple[Any, ...], results: tuple[Any, ...]) -> None:
    for target, result in zip(targets, results, strict=True):
        if isinstance(target, Tensor) and result is not None:
            target.copy_(result)


def mla_layer(hidden: Tensor, out: Tensor, **members: Any) -> None:
    call = _Call(**members)
    routes, absorb = call.routes(), call.batch.decode_only and call.options.fp8_heads is None
    queries = call.prepare(hidden, absorb, any(x.path is Path.SPARSE for x in routes))
    values = call.attend(queries, routes)
    if out.dim() == 3:
        out.copy_(values)
    else:
        project(values.flatten(1), call.weights.out, out=out)


def mla_prepare(hidden: Tensor, queries: LayerQueries, **members: Any) -> None:
    chooses = queries.index_q is not None
    copy_results(queries, _Call(**members).prepare(hidden, queries.absorbed, chooses))


def mla_rotate_and_cache(projected: Projected, queries: LayerQueries, **members: Any) -> None:
    call = _Call(**members)
    copy_results(queries, rotate_and_cache(call.weights, projected, call.cos_sin, *call.step))


def mla_attend(queries: LayerQueries, out: Tensor, **members: Any) -> None:
    call = _Call(**members)
    out.copy_(call.attend(queries, call.routes()))
