"""What a caller may choose about a layer."""

from typing import NamedTuple

import torch

from latenta.weights.fp8_heads import Fp8Heads

CONTEXT_CHUNK = 2048


class Options(NamedTuple):
    """Pickles hold these by position, so new ones go last."""

    context_chunk: int = CONTEXT_CHUNK
    round_probabilities: bool = False
    fp8_heads: Fp8Heads | None = None
    stored: torch.dtype | None = None  # Of the latent, for a caller that makes the caches
    batch_invariant: bool = False
    integer_products: bool = False
    prepare: bool = False  # For a caller that reads the weights
    weight_quant: str | None = None  # Likewise
    linear_quant: str | None = None  # For a caller that runs a model's other linear layers

    @property
    def switches(self) -> dict[str, bool]:
        """Returns the options that a layer passes on to its attention."""
        return {
            "round_probabilities": self.round_probabilities,
            "batch_invariant": self.batch_invariant,
            "integer_products": self.integer_products,
        }
