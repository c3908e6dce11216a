"""Seeded random layers and models in the shapes of real ones, for examples and benchmarks."""

from latenta.models.synthetic import (
    V2_LITE,
    V3,
    CompressedShape,
    LayerShape,
    Random,
    quantised,
    v2_lite_model,
    v4_model,
)

__all__ = [
    "V2_LITE",
    "V3",
    "CompressedShape",
    "LayerShape",
    "Random",
    "quantised",
    "v2_lite_model",
    "v4_model",
]
