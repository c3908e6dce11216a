"""Copies of W_uk and W_uv for `bmm_transpose_fp8`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from latenta.weights.mla import MLAWeights
from latenta.weights.quantization import quantize


class Fp8Heads(NamedTuple):
    """W_uk and W_uv, each with a scale for each head."""

    absorb: tuple[Tensor, Tensor]
    expand: tuple[Tensor, Tensor]

    @classmethod
    def of(cls, weights: MLAWeights) -> Fp8Heads:
        both = (weights.w_uk.mT.contiguous().mT, weights.w_uv)  # Dense along the summed axis
        pairs = (quantize(each, torch.float8_e4m3fn, (1, 2)) for each in both)
        return cls(*((codes, scale.flatten()) for codes, scale in pairs))
