"""Compiles kernels for a GPU that is not there, from the very calls that would launch them."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

import latenta
from latenta.backends.choice import chosen
from latenta.backends.triton import attention, launch
from latenta.models.synthetic import Random, quantised
from support import offsets

# The target, and the bytes of shared memory that its maker gives a block.
CHIPS = {
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 163_840),
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "gfx90a": (GPUTarget("hip", "gfx90a", 64), 49_152),  # Not in the table: any GPU's least
}


@contextmanager
def compiling(chip):
    """Gives the list of kernels. An option that Triton overrides, or warns of, is an error."""
    (target, shared_bytes), kernels, run = CHIPS[chip], [], JITFunction.run
    absent = SimpleNamespace(
        get_current_device=lambda: (chip, launch.options_for(chip)),
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )

    def compile_only(function, *, grid, warmup, **named):
        kernel = run(function, grid=grid, warmup=True, **named)
        for option, value in launch.options_for(chip).compiler:
            if option in named and getattr(kernel.metadata, option) != value:
                raise ValueError(f"{chip} does not take {option} = {value}")
        if (needed := kernel.metadata.shared) > shared_bytes:
            raise ValueError(f"{kernel.name} needs {needed} bytes of {chip}'s {shared_bytes}")
        kernels.append(kernel)

    with (
        mock.patch.object(driver, "_active", absent),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.multiple(launch, architecture_of=lambda device: chip, INTERPRETED=True),
        mock.patch.object(attention, "processors_of", return_value=128),
        chosen("triton"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", UserWarning)
        yield kernels


def decode(dtype, quant=None):
    random = Random(dtype)
    cache, table = random.paged([1024, 64], 64)
    q = random.normal(2, 128, 576).split(512, 2)
    cache = quantised(cache, quant) if quant else cache
    latenta.mla_decode(
        *q,
        cache,
        table,
        torch.tensor([1024, 64]),
        scale=0.1,
        sink=torch.zeros(128) if quant else None,
    )


def prefill(dtype):
    q, k, v = (Random(dtype).normal(256, 16, width) for width in (192, 192, 128))
    latenta.varlen_attention(q, k, v, offsets([256]), offsets([256]), scale=0.1)


def widest():
    """Keys and values that each fill the wide tile, with every optional input."""
    q, k, v, rope = (Random().normal(256, 2, width) for width in (640, 640, 512, 128))
    options = {"q_rope": rope, "k_rope": rope, "visible": torch.arange(256), "scale": 0.1}
    options |= {"sink": torch.zeros(2), "window": 100}
    lengths = torch.tensor([256])
    k, v, options["k_rope"] = (x.transpose(0, 1)[None] for x in (k, v, rope))
    latenta.varlen_attention(q, k, v, offsets([256]), None, k_lens=lengths, **options)


def product():
    random = Random()
    latenta.bmm_transpose(random.normal(128, 2, 512), random.normal(2, 512, 128))


def fp8_product():
    random = Random()
    weights = random.normal(2, 128, 512).to(torch.float8_e4m3fn).mT
    latenta.bmm_transpose_fp8(random.normal(128, 2, 512), weights, 0.5)


def small_kernels():
    random = Random()
    latenta.merge_states(
        random.normal(2, 9, 16, 128), random.normal(2, 9, 16).float(), sink=torch.zeros(16)
    )
    for quant in (None, "fp8", "int8"):
        cache = latenta.LatentCache.allocate(2, 64, quant=quant)
        latenta.write_cache(*random.normal(3, 576).split(512, 1), cache, torch.arange(3))


# Between them they fill every tile of a row of the table.
CALLS = {
    "decode": lambda: decode(torch.bfloat16),
    "decode from fp8": lambda: decode(torch.bfloat16, "fp8"),
    "prefill": lambda: prefill(torch.float16),
    "widest": widest,
    "product": product,
    "fp8 product": fp8_product,
    "small kernels": small_kernels,
}
