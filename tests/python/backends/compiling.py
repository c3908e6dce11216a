"""Compiles kernels for a GPU that is not there, from the very calls that would launch them."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from latenta.backends.choice import chosen
from latenta.backends.triton import attention, launch, trial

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
        mock.patch.object(trial, "admit"),
        chosen("triton"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", UserWarning)
        yield kernels
