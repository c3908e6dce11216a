"""The weights of one MLA layer, as views of the tensors that a model already holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from latenta._core.arguments import (
    INDEX_DTYPES,
    VALUE_DTYPES,
    allow,
    require,
    require_callable,
    require_count,
    require_dtype,
    require_items,
    require_number,
    require_one_device,
    require_size,
)
from latenta._core.staleness import refresh
from latenta._core.types import Pairing
from latenta.weights import quantization
from latenta.weights.following import Source
from latenta.weights.indexer import HeadScaling, IndexerWeights, check_vectors, converted
from latenta.weights.parts import PACKED, RMSNorm, check_part
from latenta.weights.projections import (
    AnyProjection,
    Projection,
    StaticInt8Projection,
    check_form,
    mapped,
    shape_of,
)

_PROJECTIONS = ("q_up", "q_down", "kv_down", "kv_up", "out", "gate")
FORMS = ("fp8", "int8", "int8_static")
_PARTS = (*_PROJECTIONS, "q_norm", "kv_norm", "rope_norm")
# These settings change what `mla_preprocess` would have to compute.
UNFUSED = ("gated_queries", "rope_norm", "shares_latents", "head_scaling")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MLAWeights:
    """D is the hidden width and Q the query rank. Widths are read from the tensors' shapes."""

    heads: int
    scale: float  # Of the softmax
    q_down: AnyProjection | None = None  # [Q, D]; None in a model without query rank
    q_norm: RMSNorm | None = None  # [Q]
    q_up: AnyProjection  # [H * (N + R), Q], or [H * (N + R), D] without query rank
    kv_down: AnyProjection  # [C + R, D]
    kv_norm: RMSNorm  # [C]
    kv_up: AnyProjection  # [H * (N + V), C], without bias. Its input is never quantised.
    out: AnyProjection  # [D, H * V]
    pairing: Pairing = "halves"
    latent_scale: float = 1.0  # Multiplies the normalised latent
    position_scaling: tuple[float, int] | None = None  # (beta, length); see `query_scale`
    top_k: int | None = None  # A sparse layer attends to so many keys
    indexer: IndexerWeights | None = None  # Without one, it takes those of an earlier layer
    head_share: tuple[int, int] = (0, 1)  # Which of how many shares of a layer's heads these are
    gate: AnyProjection | None = None  # [H or H * V, D]; its sigmoid multiplies the values
    # `q_up` is [H * (N + R + V), 2 * Q]. It takes the normalised and then the plain result of
    # `q_down`, and gives each head V gates after its query.
    gated_queries: bool = False
    sink: Tensor | None = None  # [H], float32, as in `mla_decode`
    window: int | None = None  # Likewise; not in a sparse layer
    rope_norm: RMSNorm | None = None  # [R], of the rope key before it is rotated
    head_scaling: HeadScaling | None = None  # [H]
    # An earlier layer writes the cache. `kv_down`, of shape [C + R, 0], and `kv_norm` give widths.
    shares_latents: bool = False
    source: Source | None = field(default=None, init=False)  # Set by `from_module`

    def __post_init__(self) -> None:
        op = "MLAWeights"
        require_size(op, 1, heads=self.heads)
        for name in _PROJECTIONS:
            if name not in ("q_down", "gate") or getattr(self, name) is not None:
                check_form(op, name, getattr(self, name))
        require(op, RMSNorm, kv_norm=self.kv_norm)
        allow(op, RMSNorm, q_norm=self.q_norm, rope_norm=self.rope_norm)
        require(op, bool, gated_queries=self.gated_queries, shares_latents=self.shares_latents)
        if self.pairing not in get_args(Pairing):
            raise ValueError(f"{op}: pairing must be in {get_args(Pairing)}, got {self.pairing!r}")
        self._check_numbers()
        first_plain = None
        for name in _PARTS:
            if (part := getattr(self, name)) is not None:
                check_part(name, part, self.q_up.weight)
            if isinstance(part, Projection):
                like, dtype = first_plain = first_plain or (name, part.weight.dtype)
                if part.weight.dtype != dtype:
                    raise TypeError(
                        f"{op}: {name} must be {dtype} like {like}, got {part.weight.dtype}"
                    )
        self._check_widths()
        if self.top_k is not None:
            require_size(op, 1, top_k=self.top_k)
        if self.indexer is not None:
            self._check_indexer(self.indexer)
        self._check_variations()

    def _check_numbers(self) -> None:
        op, scaling = "MLAWeights", self.position_scaling
        require_number(op, "scale", self.scale)
        require_number(op, "latent_scale", self.latent_scale)
        require_items(op, "head_share", self.head_share, int, 2)
        if not 0 <= self.head_share[0] < self.head_share[1] <= 2**31:
            raise ValueError(f"{op}: head_share must be (i, n) with i < n, got {self.head_share}")
        if scaling is not None:
            require_items(op, "position_scaling", scaling, object, 2)
            require_number(op, "position_scaling[0]", scaling[0])
            require_count(op, 1, **{"position_scaling[1]": scaling[1]})

    def _check_variations(self) -> None:
        op, heads = "MLAWeights", self.heads
        if self.gated_queries and (self.q_down is None or self.gate is not None):
            raise ValueError(f"{op}: gated_queries must come with q_down, and without gate")
        gates = [(rows, self.hidden_dim) for rows in (heads, heads * self.value_dim)]
        if self.gate is not None and (shape := tuple(shape_of(self.gate))) not in gates:
            raise ValueError(f"{op}: gate must have shape {gates[0]} or {gates[1]}, got {shape}")
        require_one_device(op, q_up=self.q_up.weight, sink=self.sink)
        if (sink := self.sink) is not None and (sink.shape, sink.dtype) != (
            (heads,),
            torch.float32,
        ):
            raise ValueError(
                f"{op}: sink must be float32 of shape [{heads}], "
                f"got {sink.dtype} of shape {list(sink.shape)}"
            )
        if self.window is not None:
            require_count(op, 1, window=self.window)
            if self.top_k is not None:
                raise ValueError(f"{op}: window must be None in a layer with top_k")
        if self.rope_norm is not None and (found := len(self.rope_norm.weight)) != self.rope_dim:
            raise ValueError(f"{op}: rope_norm must have R={self.rope_dim} weights, got {found}")
        if self.head_scaling is not None:
            check_vectors(
                op, "head_scaling", self.head_scaling, HeadScaling, heads, self.q_up.weight
            )

    def _check_indexer(self, indexer: IndexerWeights) -> None:
        op = "MLAWeights"
        require(op, IndexerWeights, indexer=indexer)
        if self.top_k is None or (self.q_down is None and indexer.input_norm is None):
            raise ValueError(
                f"{op}: indexer must come with top_k and q_down, which feeds it, or an input_norm"
            )
        if (self.top_k + 1) % indexer.rate or self.top_k < indexer.rate:
            raise ValueError(
                f"{op}: top_k must be k * {indexer.rate} + {indexer.rate - 1}, for k whole groups "
                f"of pooled keys and an unfinished one, got {self.top_k}"
            )
        if indexer.width < self.rope_dim:
            raise ValueError(
                f"{op}: indexer must be at least R={self.rope_dim} wide, got {indexer.width}"
            )
        for name, part in indexer.projections().items():
            check_part(f"indexer.{name}", part, self.q_up.weight)
            is_inner = name == "q" and indexer.input_norm is None
            inputs = shape_of(self.q_down)[0] if self.q_down and is_inner else self.hidden_dim
            if part.weight.shape[1] != inputs:
                raise ValueError(
                    f"{op}: indexer.{name} must have {inputs} inputs, got {part.weight.shape[1]}"
                )
            if (
                name != "head_weights"
                and isinstance(part, Projection)
                and part.weight.dtype != self.dtype
            ):
                raise TypeError(
                    f"{op}: indexer.{name} must be {self.dtype}, got {part.weight.dtype}"
                )

    def _check_widths(self) -> None:
        """`mla_preprocess` checks its own weights, but by then the later steps' must be sound."""
        if self.kv_up.bias is not None:
            raise ValueError("MLAWeights: kv_up must have no bias, got one")
        if isinstance(self.kv_up, StaticInt8Projection):
            raise TypeError("MLAWeights: kv_up must not be static, as absorption skips its input")
        heads, nope, rope, value = self.heads, self.nope_dim, self.rope_dim, self.value_dim
        q_up, kv_up, out = (shape_of(x) for x in (self.q_up, self.kv_up, self.out))
        if rope < 0:
            name, expected = "kv_down", f"[C + R, D] with C={self.latent_dim}"
        elif nope < 0 or q_up[0] % heads:
            name, expected = "q_up", f"[H * (N + R), inputs] with H={heads} and R={rope}"
        elif value < 0 or kv_up[0] % heads or kv_up[1] != self.latent_dim:
            name, expected = (
                "kv_up",
                f"[H * (N + V), {self.latent_dim}] with H={heads} and N={nope}",
            )
        elif out[1] != heads * value:
            name, expected = "out", f"[D, H * V] with H={heads} and V={value}"
        else:
            return
        shape = list(shape_of(getattr(self, name)))
        raise ValueError(f"MLAWeights: {name} must have shape {expected}, got {shape}")

    @classmethod
    def from_module(cls, attention: torch.nn.Module) -> MLAWeights:
        """Views of a transformers attention module's parameters, with its family's conventions.

        An `MLAAttention` made from them reads the module again at each call.
        """
        require("MLAWeights.from_module", torch.nn.Module, attention=attention)
        from latenta.models.modules import weights_of_module

        return weights_of_module(attention)

    @classmethod
    def from_tensors(
        cls,
        tensors: Mapping[str, Tensor],
        config: Any,
        *,
        prefix: str = "",
        layer: int | None = None,
    ) -> MLAWeights:
        """Views of a checkpoint's tensors, such as `prefix + "kv_b_proj.weight"`.

        Args:
            config: The model's transformers configuration, or the contents of its config.json.
            layer: Its number, where layers differ; by default the one in `prefix`.
        """
        op = "MLAWeights.from_tensors"
        require(op, Mapping, tensors=tensors)
        require(op, str, prefix=prefix)
        if layer is not None:
            require_count(op, 0, layer=layer)
        from latenta.models.checkpoints import weights_of_tensors

        return weights_of_tensors(op, tensors, config, prefix, layer)

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | Path,
        layer: int,
        *,
        revision: str | None = None,
        subfolder: str = "",
        variant: str | None = None,
    ) -> MLAWeights:
        """The tensors that transformers would load into one layer, in their stored dtypes.

        Args:
            checkpoint: A folder, or a name on the hub.
            layer: Its number among the MLA layers that config.json describes.
            revision: A branch, tag or commit on the hub.
            subfolder: The folder inside `checkpoint` that holds config.json.
            variant: Selects the files with this infix, as "fp16" does model.fp16.safetensors.
        """
        from latenta.models.files import weights_of_files

        return weights_of_files(checkpoint, layer, revision, subfolder, variant)

    @property
    def dtype(self) -> torch.dtype:
        """Of the plain projections. Without any, it is the norm's, and any activations will do."""
        parts = [getattr(self, name) for name in _PROJECTIONS]
        return next((x for x in parts if isinstance(x, Projection)), self.kv_norm).weight.dtype

    @property
    def is_quantized(self) -> bool:
        """Whether any projection is."""
        return not (
            isinstance(self.q_up, Projection)
            and isinstance(self.kv_down, Projection)
            and isinstance(self.kv_up, Projection)
            and isinstance(self.out, Projection)
            and (self.q_down is None or isinstance(self.q_down, Projection))
            and (self.gate is None or isinstance(self.gate, Projection))
        )

    @property
    def hidden_dim(self) -> int:
        return shape_of((self.q_down or self.q_up) if self.shares_latents else self.kv_down)[1]

    @property
    def latent_dim(self) -> int:
        return self.kv_norm.weight.shape[0]

    @property
    def rope_dim(self) -> int:
        return shape_of(self.kv_down)[0] - self.latent_dim

    @property
    def nope_dim(self) -> int:
        gates = shape_of(self.out)[1] if self.gated_queries else 0
        return (shape_of(self.q_up)[0] - gates) // self.heads - self.rope_dim

    @property
    def value_dim(self) -> int:
        return self.kv_up.weight.shape[0] // self.heads - self.nope_dim

    @property
    def w_uk(self) -> Tensor:
        """[H, N, C]: takes a query into the latent space. Of 8-bit weights, a dequantised copy."""
        return self._kv_up_by_head()[:, : self.nope_dim]

    @property
    def w_uv(self) -> Tensor:
        """[H, C, V]: takes attention's output out of the latent space."""
        return self._kv_up_by_head()[:, self.nope_dim :].mT

    def _kv_up_by_head(self) -> Tensor:
        values = quantization.dequantize(self.kv_up, self.dtype)
        return torch.unflatten(values, 0, (self.heads, -1))

    def query_scale(self, positions: Tensor | None) -> Tensor | None:
        """1 + beta * ln(1 + position // length) under `position_scaling`, else None."""
        require_dtype("MLAWeights.query_scale", INDEX_DTYPES, positions=positions)
        return query_scale_of(self.position_scaling, positions)

    def map(self, convert: Callable[[Tensor], Tensor]) -> MLAWeights:
        """The same layer with every tensor converted, as in `weights.map(Tensor.bfloat16)`.

        Codes, scales and the sink keep their dtypes.
        """
        require_callable("MLAWeights.map", "convert", convert)
        parts: dict[str, Any] = {"head_scaling": converted(self.head_scaling, convert)}
        for name in _PARTS:
            if (part := getattr(self, name)) is not None:
                parts[name] = (converted if isinstance(part, RMSNorm) else mapped)(part, convert)
        if self.sink is not None:
            refresh(self.sink)
            sink = convert(self.sink)
            parts["sink"] = sink if sink.dtype == self.sink.dtype else self.sink.to(sink.device)
        return replace(self, indexer=self.indexer and self.indexer.map(convert), **parts)

    def quantize(self, form: str, *, calibration: Tensor | None = None) -> MLAWeights:
        """The same layer with its plain projections in 8 bits, but for an indexer's.

        Args:
            form: "fp8" for blocks, "int8" for W8A8 with a scale for each token, or "int8_static".
            calibration: For "int8_static", typical hidden states [T, D]. They do not show the
                inputs of `kv_up` and `out`, which become "int8".
        """
        op = "MLAWeights.quantize"
        if form not in FORMS:
            raise ValueError(f"{op}: form must be in {FORMS}, got {form!r}")
        if (form == "int8_static") != (calibration is not None):
            raise ValueError(f"{op}: calibration must be given exactly when form is 'int8_static'")
        inputs = {} if calibration is None else self._inputs_for(op, calibration)
        return self.with_parts(
            {
                name: quantization.in_form(op, name, part, form, inputs.get(name))
                for name, part in self.matrices().items()
                if isinstance(part, Projection)
            }
        )

    def matrices(self) -> dict[str, AnyProjection]:
        """The projections but an indexer's, by name, as a step reads them."""
        keys = () if self.shares_latents else ("kv_down",)
        names = "q_down", *keys, "q_up", "gate", "kv_up", "out"
        return {name: part for name in names if (part := getattr(self, name)) is not None}

    def may_pack(self, name: str) -> bool:
        return name in PACKED

    def with_parts(self, parts: Mapping[str, Any]) -> MLAWeights:
        return replace(self, **parts)

    def _inputs_for(self, op: str, hidden: Tensor) -> dict[str, Tensor]:
        require_dtype(op, (*VALUE_DTYPES, torch.float64), calibration=hidden)
        require_one_device(op, weights=self.q_up.weight, calibration=hidden)
        if hidden.shape[1:] != (self.hidden_dim,) or not len(hidden) or not hidden.isfinite().all():
            raise ValueError(
                f"{op}: calibration must be finite, of shape [T, {self.hidden_dim}] with T > 0, "
                f"got shape {list(hidden.shape)}"
            )
        inner = hidden = hidden.detach().to(self.dtype).contiguous()
        if self.q_down is not None and self.q_norm is not None:
            gain, shift, eps = self.q_norm
            from latenta.ops.project import project

            plain = project(hidden, self.q_down, out_dtype=torch.float32)
            inner = torch.rms_norm(plain, gain.shape, gain.float(), eps) + (
                0 if shift is None else shift
            )
            inner = torch.cat([inner, plain], 1) if self.gated_queries else inner
        return {"q_down": hidden, "kv_down": hidden, "gate": hidden, "q_up": inner}

    def __repr__(self) -> str:
        return (
            f"MLAWeights(hidden={self.hidden_dim}, heads={self.heads}, latent={self.latent_dim}, "
            f"rope={self.rope_dim}, nope={self.nope_dim}, value={self.value_dim}, "
            f"dtype={self.dtype})"
        )


def query_scale_of(scaling: tuple[float, int] | None, positions: Tensor | None) -> Tensor | None:
    if scaling is None:
        return None
    if positions is None:
        raise ValueError("MLAWeights: positions must be given under position_scaling, got None")
    beta, length = scaling
    return 1 + beta * torch.log1p((positions.clamp(min=0) // length).float())
