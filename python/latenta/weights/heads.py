"""What the stages after the first projections read of a layer's weights."""

from dataclasses import dataclass

from torch import Tensor

from latenta._core.types import Pairing
from latenta.weights.indexer import HeadScaling, KeyPooling
from latenta.weights.mla import MLAWeights
from latenta.weights.projections import AnyProjection


@dataclass
class IndexerSettings:
    """These are members of `IndexerWeights`. Of `pooling`, only the position bias is read."""

    pairing: Pairing
    turns_last: bool = False
    head_scaling: HeadScaling | None = None
    pooling: KeyPooling | None = None

    @property
    def rate(self) -> int:
        return 1 if self.pooling is None else len(self.pooling.position_bias)


@dataclass
class HeadWeights:
    """These are members of `MLAWeights`, for an engine that runs the projections itself."""

    kv_up: AnyProjection
    heads: int
    value_dim: int
    scale: float
    top_k: int | None = None
    sink: Tensor | None = None
    window: int | None = None
    pairing: Pairing = "none"
    head_scaling: HeadScaling | None = None
    indexer: IndexerSettings | None = None

    @property
    def latent_dim(self) -> int:
        return self.kv_up.weight.shape[1]

    @property
    def nope_dim(self) -> int:
        return self.kv_up.weight.shape[0] // self.heads - self.value_dim


StageWeights = MLAWeights | HeadWeights
