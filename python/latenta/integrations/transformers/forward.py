"""What an enabled MLA model runs in place of its attention."""

import warnings
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.autocast import under_autocast, without_autocast
from latenta._core.errors import UnsupportedError
from latenta._core.gradients import fail_in_backward
from latenta._core.pickled import offer_in
from latenta.integrations.transformers import captured, indexer_keys, paged, traced
from latenta.integrations.transformers.arguments import by_name, cache_in, rounds_by_default
from latenta.integrations.transformers.caches import (
    open_rows,
    shared_rows,
    with_pooled_keys,
)
from latenta.integrations.transformers.copies import step_weights
from latenta.integrations.transformers.decoder import STEP, is_placeholder
from latenta.integrations.transformers.masks import read_mask
from latenta.integrations.transformers.parts import (
    KV_UP,
    OUT,
    call,
    inner_scale,
    is_fused,
    parts_of,
    projected,
)
from latenta.integrations.transformers.passes import Layer, assembled, run_passes
from latenta.integrations.transformers.requests import check_request
from latenta.integrations.transformers.rows import Rows, RowShape
from latenta.integrations.transformers.step import Plan, Step, Tokens, plan_padded
from latenta.layer.options import Options
from latenta.models.checkpoints import assemble, pooling_names_of
from latenta.models.families import Features, Traits, family_of_module
from latenta.models.modules import Parts
from latenta.models.rope_tables import angle_table
from latenta.weights.following import Reading


def check_supported(attention: Any, options: Options) -> None:
    parts = parts_of("enable", attention)
    _check_quantisable(parts, options)
    try:
        if not parts.obstacles:
            assemble("enable", parts.tensors, parts.traits)
    except TypeError as error:
        raise UnsupportedError(f"enable: these weights are not supported: {error}") from error
    check_request(attention, {})


def _check_quantisable(parts: Parts, options: Options) -> None:
    if options.weight_quant is not None and parts.obstacles:
        name, reason = next(iter(parts.obstacles.items()))
        raise UnsupportedError(
            f"latenta: weight_quant is not supported, as {name} {reason} and so must be called"
        )


def attention_forward(
    attention: Any, options: Options, /, *args: Any, **kwargs: Any
) -> tuple[Tensor | None, ...]:
    arguments = by_name(attention, args, kwargs)
    check_request(attention, arguments)
    with torch.no_grad():
        out, chosen = _Call(attention, options, arguments).run()
    out = fail_in_backward(out, chain([arguments["hidden_states"]], attention.parameters()))
    shares_indices = family_of_module("latenta", attention).shares_indices
    return (out, None, chosen) if shares_indices else (out, None)


def forward_or_stock(attention: Any, options: Options, /, *args: Any, **kwargs: Any) -> Any:
    """Under `attn_implementation="latenta"`, the stock layer takes what the whole layer cannot."""
    options = options._replace(round_probabilities=rounds_by_default(attention))
    if is_placeholder(by_name(attention, args, kwargs).get("attention_mask")):
        return attention_forward(attention, options, *args, **kwargs)
    return _try_forward(attention, options, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _try_forward(attention: Any, options: Options, args: Any, kwargs: Any) -> Any:
    try:
        return attention_forward(attention, options, *args, **kwargs)
    except UnsupportedError as error:
        warnings.warn(f"{error}. So the slow stock layer runs, which expands keys", stacklevel=1)
    return type(attention).forward(attention, *args, **kwargs)


class _Call:
    """One call of one layer. Its weights are read anew, as the model may have changed since."""

    def __init__(self, attention: Any, options: Options, arguments: dict[str, Any]) -> None:
        self.attention, self.options, self.arguments = attention, options, arguments
        self.past, self.parts = cache_in(arguments), parts_of("latenta", attention)
        _check_quantisable(self.parts, options)
        self.step: Step = arguments.get(STEP) or Step()
        self.given: Tensor = arguments["hidden_states"]
        self.hidden = self.given
        if under_autocast(self.given):
            wide = [x for x in attention.parameters() if x.dim() == 2 and x.itemsize > 1]
            self.hidden = self.given.to(wide[0].dtype if wide else self.given.dtype)

        self.traits = traits = self.parts.traits
        if traits.indexer_pairing is not None:
            self.step.top_k = traits.top_k
        elif traits.top_k is not None:
            # In a compiled frame, torch 2.11 cannot store what `_replace` returns, so it is remade.
            self.traits = Traits(*traits._replace(top_k=self.step.top_k or traits.top_k))
        if traits.window is not None:  # So few tokens stay plain.
            self.options = Options(*options._replace(stored=None, integer_products=False))
        self.shape = RowShape(
            attention.kv_lora_rank,
            attention.qk_rope_head_dim,
            None if traits.indexer_pairing is None else attention.indexer.head_dim,
            traits.top_k is not None,
            self.hidden.dtype,
            self.options.stored,
            traits.window,
        )
        self.cos_sin = self._cos_sin()

    def run(self) -> tuple[Tensor, Tensor | None]:
        """The output, and in a graph the slots that later layers share."""
        attention, parts, chosen = self.attention, self.parts, None
        tensors, traits = parts.tensors, self.traits
        if not is_fused(parts):
            angles = self.cos_sin, self.arguments.get("position_ids")
            tensors = tensors | projected(attention, parts, self.given, *angles, self.hidden.dtype)
            traits = traits._replace(scale=traits.scale / inner_scale(attention))
        layer = Layer(tensors, traits, attention.v_head_dim, self.options)
        if not torch.compiler.is_compiling() and not self._is_captured():
            # After a graph break, torch.compile runs this frame as it is, and traces what it calls.
            out = _outside_graph(self, layer)
        elif KV_UP in parts.obstacles or not self._can_trace():
            if torch.compiler.is_exporting():
                raise UnsupportedError(
                    "latenta: torch.export is not supported with this cache or these weights"
                )
            out = _outside_graph(self, layer)
        else:
            out, chosen = self._trace(layer)
        out = out.unflatten(0, self.hidden.shape[:2])
        if OUT in parts.obstacles:
            out = call(attention, parts, OUT, out)
        return out.to(self.given.dtype), chosen

    def _is_captured(self) -> bool:
        """Whether `torch.cuda.graph` is capturing a step that it can hold."""
        if not captured.may_be_captured(self.hidden.device) or KV_UP in self.parts.obstacles:
            return False
        step = self.past, self.attention.layer_idx, self.hidden, self._mask()[0]
        return self._can_trace() and traced.is_captured_decode(*step)

    def _can_trace(self) -> bool:
        if self.options.weight_quant is not None:  # A graph would read the model's own weights.
            return False
        if self.traits.features != Features():
            return False
        # Indices that travel in the graph and those that travel with the step cannot meet.
        if self.shape.is_sparse and self.step.ran_eagerly:
            return False
        return traced.can_trace(self.past, self.attention.layer_idx, self.shape)

    def _mask(self) -> tuple[Any, bool]:
        """And whether it is the decoder's own. Something may have given this layer another."""
        mask = self.arguments.get("attention_mask")
        return (self.step.mask, True) if is_placeholder(mask) else (mask, False)

    def _cos_sin(self) -> Tensor:
        """Returns the angles [B * S, R], with a row for each token."""
        batch, new = self.given.shape[:2]
        if self.traits.pairing == "none":
            return self.given.new_empty(batch * new, 0)
        table = angle_table(self.arguments["position_embeddings"])
        return table.expand(batch, new, -1).flatten(0, 1)

    def _tokens(self) -> Tokens:
        mask, is_decoders = self._mask()
        if self.shape.is_sparse and not is_decoders:
            mask = indexer_keys.padding_of(mask)
        return Tokens(self.arguments.get("position_ids"), mask, is_decoders)

    def _trace(self, layer: Layer) -> tuple[Tensor, Tensor | None]:
        attention, hidden, traits = self.attention, self.hidden, self.traits
        chosen = self.arguments.get("prev_topk_indices")
        if traits.indexer_pairing is not None and traits.top_k is not None:
            size = (len(hidden) * hidden.shape[1], traits.top_k)
            shares = family_of_module("latenta", attention).shares_indices
            chosen = hidden.new_full(size, -1, dtype=torch.int64) if shares else None
        is_called = OUT in self.parts.obstacles
        width = traits.heads * layer.value_dim if is_called else hidden.shape[2]
        step = hidden, self.cos_sin, self._tokens(), self.shape, self.past, attention.layer_idx
        out = traced.trace_step(self.step, layer, *step, chosen, width)
        return out, chosen

    def _run_eagerly(self, layer: Layer) -> Tensor:
        if (reason := self.parts.obstacles.get(KV_UP)) is not None:
            warnings.warn(
                f"latenta: {KV_UP} {reason}, so it is called on the whole cache at each step, "
                "as slowly as without latenta",
                stacklevel=1,
            )
            layer = layer._replace(expand=partial(call, self.attention, self.parts, KV_UP))
        if is_fused(self.parts):
            reading = Reading(layer.tensors, (layer.traits, layer.value_dim), assembled)
            weights = step_weights(self.attention, reading, self.past, self.options)
            layer = layer._replace(weights=weights)
        self.step.ran_eagerly = True
        with without_autocast(self.hidden):
            rows = self._open()
            tokens = self.hidden.flatten(0, 1)
            tokens = tokens if tokens.stride(1) == 1 else tokens.contiguous()
            out = run_passes(layer, tokens, self.cos_sin, rows, self._plan(rows))
            rows.commit()
        return out

    def _open(self) -> Rows:
        attention, past = self.attention, self.past
        if paged.is_paged(past):
            return paged.open_pages(past, attention, self.shape)
        if paged.is_trial(past):
            paged.answer_trial(past, attention, self.hidden, self.shape)
            past = None
        own, shape = (past, attention.layer_idx, self.hidden), self.shape
        if self.traits.shared_widths is not None:
            if shape.rope not in self.step.latents:
                raise UnsupportedError(
                    "latenta: a layer that shares latents must run in its enabled model"
                )
            return shared_rows(self.step.latents[shape.rope], *own, shape)
        if shape.index_key is not None and (names := pooling_names_of(self.traits)):
            rows = open_rows(*own, shape._replace(index_key=None))
            form = shape.index_key, len(self.parts.tensors[names[1]]), False
            layer = indexer_keys.StockLayer() if past is None else past.layers[attention.layer_idx]
            return with_pooled_keys(rows, layer, self.hidden, self._counts(rows), form)
        rows = open_rows(*own, shape)
        if vars(attention).get("store_full_length_kv"):
            self.step.latents[shape.rope] = rows
        return rows

    def _counts(self, rows: Rows) -> Tensor:
        """The real tokens before each column."""
        (batch, new), device = self.hidden.shape[:2], self.hidden.device
        real = read_mask(self._tokens().mask, batch, rows.past, new, None).real
        if real is None:
            return torch.arange(rows.past + new + 1, device=device).expand(batch, -1)
        return pad(real.to(device).cumsum(1), (1, 0))

    def _plan(self, rows: Rows) -> Plan:
        (batch, new), traits = self.hidden.shape[:2], self.traits

        def make() -> Plan:
            if paged.is_paged(self.past):
                return paged.plan_pages(self.past, self.attention.layer_idx, self.arguments, traits)
            return plan_padded(rows, batch, new, self._tokens(), traits)

        # A hook may give each layer other arguments, or change them in place.
        mask, is_decoders = self._mask()
        reads_positions = traits.position_scaling is not None or not rows.kept
        positions = self.arguments.get("position_ids") if reads_positions else None
        key = rows.capacity, rows.past, batch, new, self.hidden.device, is_decoders
        settings = traits.window, traits.position_scaling, self.shape.is_sparse
        return self.step.plan((key, settings), [None if is_decoders else mask, positions], make)


_outside_graph = torch.compiler.disable(
    _Call._run_eagerly,
    reason="latenta traces no 8-bit, sparse or paged cache, gate, called kv_b_proj or weight_quant",
)

offer_in(__name__)
