"""A decode step of each wider MLA family, at the widths of its default configuration."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

import latenta
from latenta import MLAWeights
from latenta.bench.case import Call, Case, Race, Work, copies_of, rotating
from latenta.bench.layer_cases import STOCK
from latenta.models.families import FAMILIES
from latenta.models.synthetic import Random
from latenta.models.traits import modelling_of
from latenta.reference.rope import rotate

LENGTH = 4096

# By label: the family, and the number of a layer of that kind.
LAYERS = {
    "axk2": ("axk2", 0),
    "bailing_hybrid": ("bailing_hybrid", 5),
    "dots3_note": ("dots3_note", 0),
    "dots3_note sliding": ("dots3_note", 2),
    "glm5_next": ("glm5_next", 3),
    "hy_v4": ("hy_v4", 0),
    "hy_v4_vl": ("hy_v4_vl", 0),
    "kimi_linear": ("kimi_linear", 4),
    "mistral_large4": ("mistral_large4", 0),
}


class Step:
    """One layer, and a cache of transformers' own that lacks its last two tokens."""

    def __init__(self, family: str, index: int) -> None:
        from transformers import AutoConfig, DynamicCache

        config, random = AutoConfig.for_model(family).get_text_config(), Random()
        config._attn_implementation = "eager" if FAMILIES[family].features.sink else "sdpa"
        self.module = modelling_of(config)[FAMILIES[family].attention](config, index)
        random.fill(self.module.bfloat16().eval())
        self.weights = weights = MLAWeights.from_module(self.module)
        self.hidden, self.index = random.normal(1, 1, weights.hidden_dim), index
        self.cos_sin = latenta.rope_table(LENGTH, weights.rope_dim)
        cache: Any = DynamicCache(config=config)
        widths = weights.latent_dim, weights.rope_dim
        cache.update(*(random.normal(1, 1, LENGTH - 2, x) for x in widths), index)
        if (indexer := weights.indexer) is not None and weights.top_k is not None:
            # Rounding must not change the choice, so all other keys score zero, and these more.
            indexer.head_weights.weight.abs_().mul_(self.hidden[0].sign())
            keys = random.normal(1, (LENGTH - 2) // indexer.rate, indexer.width)
            new = 1 if indexer.pooling else 2
            keys[:, random.permutation(keys.shape[1])[weights.top_k // indexer.rate - new :]] = 0
            cache.layers[index].compressed_states["indexer"] = keys
        self.cache = cache

    def arguments(self, length: int, dtype: torch.dtype) -> dict[str, Any]:
        angles = [x.repeat(1, 1, 2).to(dtype) for x in self.cos_sin[length - 1].tensor_split(2)]
        given = {
            "hidden_states": self.hidden.to(dtype),
            "position_embeddings": tuple(angles),
            "attention_mask": torch.arange(length + 1)[None] if self.weights.top_k else None,
            "position_ids": torch.tensor([[length - 1]]),
        }
        return given | ({"shared_kv_states": {}} if self.weights.head_scaling else {})

    def enabled(self) -> tuple[Any, Any]:
        """A module and a cache that lacks one token."""
        module, cache = latenta.enable(deepcopy(self.module)), deepcopy(self.cache)
        module(**self.arguments(LENGTH - 1, torch.bfloat16), cache=cache)
        return module, cache

    def stock(self, dtype: torch.dtype, warmed: Any) -> tuple[Any, Any]:
        layer = (cache := deepcopy(warmed)).layers[self.index]
        layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
        for states in ("compressed_states", "compression_tails"):
            for name, x in getattr(layer, states, {}).items():
                getattr(layer, states)[name] = x.to(dtype)
        return deepcopy(self.module).to(dtype), cache

    def last_token(self, dtype: torch.dtype, copies: list[tuple[Any, Any]]) -> Call:
        from latenta.integrations.transformers.rewinding import restorer_of

        arguments = self.arguments(LENGTH, dtype)

        def run(copy: tuple[Any, Any]) -> Tensor:
            restore = restorer_of(copy[1].layers[self.index])
            out: Tensor = copy[0](**arguments, cache=copy[1])[0]
            restore()
            return out

        return rotating(run, copies)

    def absorbed(self, dtype: torch.dtype, copies: list[tuple[Any, Any]]) -> Call:
        """The module's own projections, around attention in the latent space."""
        from latenta.integrations.transformers.parts import inner_scale, parts_of, projected

        weights, hidden, angles = self.weights, self.hidden.to(dtype), self.cos_sin[-1:]
        positions = torch.tensor([[LENGTH - 1]])
        nope, scale = weights.nope_dim, weights.scale / inner_scale(self.module)

        def with_room(copy: tuple[Any, Any]) -> tuple[Any, ...]:
            layer = copy[1].layers[self.index]
            rows = torch.cat([layer.keys, layer.values], 3)[0, 0]
            return copy[0], parts_of("bench", copy[0]), layer, torch.cat([rows, rows[:1]])

        def turned(x: Tensor) -> Tensor:
            return x if weights.pairing == "none" else rotate(x, angles, weights.pairing)

        def run(copy: tuple[Any, ...]) -> Tensor:
            module, parts, layer, rows = copy
            found = projected(module, parts, hidden, angles, positions, dtype)
            rows[-1:] = torch.cat([found["latent"], turned(found["rope"])], 1)
            if weights.indexer is not None:
                rows = rows[self._chosen(found, layer)]
            q, q_rope = found["q"][0], found["q_rope"][0]
            up = module.kv_b_proj.weight.unflatten(0, (weights.heads, -1))
            q_rope = q_rope if weights.head_scaling else turned(q_rope)
            q = torch.cat([(q[:, None] @ up[:, :nope])[:, 0], q_rope], 1)
            scores = (q @ rows.T).float() * scale
            if weights.sink is not None:
                scores = torch.cat([scores, weights.sink[:, None]], 1)
            latent = scores.softmax(1)[:, : len(rows)].to(dtype) @ rows[:, : weights.latent_dim]
            values = (up[:, nope:] @ latent[..., None])[..., 0]
            if "gates" in found:
                values = values * found["gates"][0].sigmoid()
            out: Tensor = module.o_proj(values.view(1, -1))
            return out

        return rotating(run, [with_room(copy) for copy in copies])

    def _chosen(self, found: dict[str, Tensor], layer: Any) -> Tensor:
        indexer, top_k, rope = self.weights.indexer, self.weights.top_k, self.weights.rope_dim
        assert indexer is not None
        assert top_k is not None
        both = torch.cat([found["index_k"], found["index_q"][0]])
        if rope:
            part = both[:, -rope:] if indexer.turns_last else both[:, :rope]
            part.copy_(rotate(part, self.cos_sin[-1:], indexer.pairing))
        key, rate = both[0], indexer.rate
        if indexer.pooling is not None:
            tail = layer.compression_tails["indexer"][0]
            tail[-1] = torch.cat([key, found["index_gates"][0]])
            members, gates = tail.chunk(2, 1)
            key = ((gates + indexer.pooling.position_bias).softmax(0) * members).sum(0)
        keys = torch.cat([layer.compressed_states["indexer"][0, : LENGTH // rate - 1], key[None]])
        scores = (keys @ both[1:].T).relu().float() @ found["index_weights"][0]
        best = scores.topk(top_k // rate, sorted=False).indices
        return (best[:, None] * rate + torch.arange(rate)).flatten()


def decode_step(family: str, index: int) -> Race:
    step = Step(family, index)
    weights, count = step.weights, sum(x.numel() for x in step.module.parameters())
    keys, row = weights.window or weights.top_k or LENGTH, weights.latent_dim + weights.rope_dim
    flops, size = count + keys * weights.heads * (row + weights.latent_dim), count + keys * row
    if (indexer := weights.indexer) is not None:
        flops += LENGTH // indexer.rate * indexer.width * indexer.heads
        size += LENGTH // indexer.rate * indexer.width
    ours = copies_of(step.enabled(), 2 * size, lambda _: step.enabled())
    peers = {}
    for name, dtype in STOCK.items():
        copies = copies_of(step.stock(dtype, ours[0][1]), size * dtype.itemsize, deepcopy)
        peers[name.replace("transformers", "absorbed")] = step.absorbed(dtype, copies)
        peers[name] = step.last_token(dtype, copies)
    shown = ("transformers fp32",)
    return Race(
        step.last_token(torch.bfloat16, ours), peers, Work(2 * flops, 2 * size), shown=shown
    )


CASES = [
    Case(f"family {label} decode L={LENGTH}", partial(decode_step, *layer), needs_transformers=True)
    for label, layer in LAYERS.items()
]
