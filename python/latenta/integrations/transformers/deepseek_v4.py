"""What an enabled DeepSeek-V4 model runs in place of its attention."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import cache_utils

from latenta._core.autocast import under_autocast, without_autocast
from latenta._core.errors import UnsupportedError
from latenta._core.gradients import fail_in_backward
from latenta._core.types import CompressedQueries
from latenta.cache.paged import LatentCache
from latenta.integrations.transformers import decoder as hooks
from latenta.integrations.transformers.arguments import by_name, cache_in, rounds_by_default
from latenta.integrations.transformers.compressed_caches import Columns, OpenLayer
from latenta.integrations.transformers.copies import step_weights
from latenta.integrations.transformers.decoder import STEP
from latenta.integrations.transformers.swap import swap_of
from latenta.layer.compressed import stages
from latenta.layer.compressed.step import CompressedBatch, CompressedCaches
from latenta.layer.options import Options
from latenta.models.deepseek_v4 import read_v4_module
from latenta.models.modules import is_causal
from latenta.models.rope_tables import angle_table
from latenta.weights.compressed import CompressedWeights


def _refuse(problem: str) -> UnsupportedError:
    return UnsupportedError(f"latenta: {problem} is not supported in DeepSeek-V4")


def check_supported(attention: Any, options: Options) -> None:
    if options.stored is not None:
        raise UnsupportedError("enable: cache_quant is not supported in DeepSeek-V4")
    read_v4_module("enable", attention).weights()
    _check_request(attention, {})


def _check_request(attention: Any, arguments: dict[str, Any]) -> None:
    if arguments.get("output_attentions", attention.config.output_attentions):
        raise _refuse("output_attentions")
    if arguments.get("is_causal") is False or not is_causal(attention):
        raise _refuse("is_causal=False")
    if attention.training and attention.attention_dropout > 0:
        raise _refuse("attention dropout")


def attach(decoder: nn.Module) -> None:
    hooks.attach(decoder, before_decoder)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _counts(decoder: Any, arguments: dict[str, Any]) -> tuple[Tensor, int]:
    """The real tokens before each column, and how many columns are new."""
    inputs = arguments.get("input_ids")
    inputs = arguments["inputs_embeds"] if inputs is None else inputs
    (rows, new), past = inputs.shape[:2], cache_in(arguments)
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if past is not None:
        _check_cache(past, len(decoder.layers))
    total = new + (0 if past is None else past.get_seq_length())
    is_packed = (
        mask is None and past is None and positions is not None and (positions.diff() != 1).any()
    )
    if is_packed or arguments.get("cu_seq_lens_q") is not None:
        raise _refuse("a batch of packed sequences")
    if mask is None:
        return torch.arange(total + 1, device=inputs.device).expand(rows, -1), new
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise _refuse("an attention_mask that is not [batch, length]")
    if len(mask) != rows or mask.shape[1] < total:
        raise ValueError(
            f"latenta: attention_mask must have shape [{rows}, {total}], got {list(mask.shape)}"
        )
    return pad(mask[:, :total].to(inputs.device).bool().cumsum(1), (1, 0)), new


def _check_cache(past: Any, layers: int) -> None:
    usable = cache_utils.DynamicSlidingWindowLayer, cache_utils.DynamicSlidingWindowCompressedLayer
    is_plain = isinstance(past, cache_utils.Cache) and type(past).update is cache_utils.Cache.update
    if (
        not is_plain
        or past.offloading
        or len(past.layers) < layers
        or any(type(x) not in usable for x in past.layers)
    ):
        raise UnsupportedError(
            f"latenta: this {type(past).__name__} is not supported in DeepSeek-V4; "
            "use a DynamicCache(config=model.config)"
        )


def before_decoder(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Keeps the model from building a [T, S] mask."""
    arguments = by_name(decoder, args, kwargs)
    enabled = [swap_of(block.self_attn) is not None for block in decoder.layers]
    if not any(enabled) or (arguments.get("input_ids") is None) == (
        arguments.get("inputs_embeds") is None
    ):
        return None
    if not all(enabled):
        raise _refuse("enabling only some layers")
    counts, new = _counts(decoder, arguments)
    arguments[STEP] = Columns.of(counts, new, decoder.config.sliding_window)
    compresses = any(kind != "sliding_attention" for kind in decoder.config.layer_types)
    arguments["attention_mask"] = {"compression": counts} if compresses else {}
    return (), arguments


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(attention: Any, options: Options, arguments: dict[str, Any]) -> Tensor:
    _check_request(attention, arguments)
    columns: Columns | None = arguments.get(STEP)
    if columns is None:
        raise _refuse("calling an attention module without its enabled model")
    _check_mask(arguments.get("attention_mask"), columns)
    past = cache_in(arguments)
    weights = step_weights(attention, read_v4_module("latenta", attention), past, options)
    hidden = arguments["hidden_states"]
    if under_autocast(hidden) and attention.kv_proj.weight.itemsize > 1:
        hidden = hidden.to(attention.kv_proj.weight.dtype)
    if past is None:
        layer = cache_utils.DynamicSlidingWindowCompressedLayer(sliding_window=weights.window)
    else:
        layer = past.layers[attention.layer_idx]
    with torch.no_grad(), without_autocast(hidden):
        if columns.counts.device != hidden.device:
            columns = Columns.of(columns.counts.to(hidden.device), columns.new, weights.window)
        opened = OpenLayer(layer, weights, hidden, columns)
        cos_sin, entry_positions = _angles(attention, arguments, columns)
        batch = columns.batch
        if weights.rate:
            table = opened.streams["compressor"].state_table()
            batch = replace(batch, state_table=table, entry_positions=entry_positions, chosen={})
        tokens = hidden.flatten(0, 1).contiguous()
        out = _run(tokens, weights, cos_sin, opened.caches(), batch, columns, options)
        if past is not None:
            opened.commit()
    return out.view(*hidden.shape[:2], -1).to(arguments["hidden_states"].dtype)


def attention_forward(
    attention: Any, options: Options, /, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    arguments = by_name(attention, args, kwargs)
    out = _forward(attention, options, arguments)
    return fail_in_backward(out, chain([arguments["hidden_states"]], attention.parameters())), None


def forward_by_name(attention: Any, options: Options, /, *args: Any, **kwargs: Any) -> Any:
    options = options._replace(round_probabilities=rounds_by_default(attention))
    return attention_forward(attention, options, *args, **kwargs)


def _check_mask(masks: Any, columns: Columns) -> None:
    """A layer computes with the model's mask, as `before_decoder` passed it on."""
    is_models = isinstance(masks, dict) and all(
        name == "compression" and (x is columns.counts or x.cpu().equal(columns.counts.cpu()))
        for name, x in masks.items()
    )
    if not is_models:
        raise _refuse("giving one layer an attention_mask of its own")


def _table(embeddings: tuple[Tensor, Tensor], rows: int) -> Tensor:
    return angle_table(embeddings, repeated=True).expand(rows, -1, -1).flatten(0, 1)


def _angles(
    attention: Any, arguments: dict[str, Any], columns: Columns
) -> tuple[Tensor, Tensor | None]:
    """A row for each token, then for each group that may close; and each real token's group."""
    compressor, counts = attention.compressor, columns.counts
    embeddings = arguments["position_embeddings"][attention.rope_layer_type]
    table = _table(embeddings, len(counts))
    if compressor is None:
        return table, None
    rate, arange = compressor.compress_rate, partial(torch.arange, device=counts.device)
    before, groups = columns.groups_before(rate), -(-columns.new // rate)
    starts = (before + arange(groups)) * rate
    own = compressor.rotary_emb(embeddings[0], starts, "compress")
    if compressor.indexer is not None:
        _check_indexer_angles(compressor.indexer, starts, own)
        _check_indexer_angles(compressor.indexer, arguments["position_ids"], embeddings)
    first = len(table) + arange(len(counts))[:, None] * groups - before
    rows = (first + counts[:, -columns.new - 1 : -1] // rate).flatten()[columns.batch.positions]
    return torch.cat([table, _table(own, len(counts))]), rows


def _check_indexer_angles(indexer: Any, positions: Tensor, used: tuple[Tensor, Tensor]) -> None:
    """The stock indexer has a rotary module of its own, and a layer here has one table."""
    own = torch.stack(indexer.rotary_emb(used[0], positions, "compress"))
    rounding = max(2 * torch.finfo(own.dtype).eps, 1e-5)
    if (own - torch.stack(used)).abs().gt(rounding).any():
        raise _refuse("an indexer whose rotary_emb gives other angles than its layer has")


def _run(
    hidden: Tensor,
    weights: CompressedWeights,
    cos_sin: Tensor,
    caches: CompressedCaches,
    batch: CompressedBatch,
    columns: Columns,
    options: Options,
) -> Tensor:
    if (real := columns.tokens) is None:
        return stages.run_layer(weights, hidden, cos_sin, caches, batch, options=options)
    out = torch.zeros_like(hidden)
    out[real] = stages.run_layer(weights, hidden[real], cos_sin, caches, batch, options=options)
    # As in the stock model, padding sees the real tokens in its window, and no entry.
    sizes = columns.sizes.flatten().index_fill(0, real, 0)
    if len(tokens := sizes.nonzero()[:, 0]):
        plain = replace(weights, rate=0, compressor=None, top_k=None, indexer=None)
        out[tokens] = _run_padding(hidden[tokens], plain, cos_sin, caches.window, columns, tokens)
    return out


def _run_padding(
    hidden: Tensor,
    weights: CompressedWeights,
    cos_sin: Tensor,
    window: LatentCache,
    columns: Columns,
    tokens: Tensor,
) -> Tensor:
    """Each token is a sequence of its own, whose row goes to a cache that nothing reads."""
    offsets = torch.arange(len(tokens) + 1, device=tokens.device)
    alone = CompressedBatch(
        seq_lens=offsets.diff(),
        cu_seqlens_q=offsets,
        longest=1,
        window_table=offsets[:-1, None],
        positions=tokens,
    )
    rows = hidden.new_empty(len(tokens), 1, weights.head_dim)
    unused = CompressedCaches(LatentCache(rows, rows[..., :0]))
    queries: CompressedQueries = stages.compressed_prepare(hidden, weights, cos_sin, unused, alone)
    # Its table has only the pages of the window's places, as a ring.
    ends, ring = columns.counts[:, -columns.new :].flatten()[tokens], columns.batch.window_table
    places = (
        ends[:, None]
        - 1
        - (ends[:, None] - 1 - torch.arange(weights.window, device=ends.device)) % weights.window
    )
    among = replace(
        alone,
        seq_lens=ends,
        longest=columns.batch.longest,
        window_table=ring[tokens[:, None] // columns.new, places % ring.shape[1]],
        window_sizes=columns.sizes.flatten()[tokens],
    )
    values = stages.compressed_attend(queries, weights, cos_sin, CompressedCaches(window), among)
    return stages.compressed_project_out(values, weights, cos_sin, tokens)
